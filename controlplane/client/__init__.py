"""The clients of a plane. What is public is exported by `controlplane` itself."""
