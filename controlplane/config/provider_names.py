"""Tells a misspelt `provider.type` from another package's, which need not be installed here."""

import unicodedata
from importlib.metadata import entry_points

from controlplane.config.errors import Origin, closest
from controlplane.config.merging import dig

ENTRY_POINT_GROUP = "tidegate.providers"
_BUILT_IN = (
    *("aws", "kuberay", "process"),
    *("aliyun", "azure", "external", "gcp", "local", "spark", "vsphere"),
    *("fake_multinode", "fake_multinode_docker", "readonly"),
)


def check_provider_name(provider: object, origin: Origin) -> None:
    """`provider` is as the file has it. One that names no type is left for the schema to refuse."""
    name, path = dig(provider, "type") or provider, ("provider", "type")
    if not isinstance(name, str) or name in _BUILT_IN or dig(provider, "package"):
        return
    installed = entry_points(group=ENTRY_POINT_GROUP).names
    if name in installed:
        return
    known = [*_BUILT_IN, *sorted(installed)]
    plain = unicodedata.normalize("NFKC", name).strip(" .").lower()
    if plain in known:
        raise origin.error(path, "is misspelt", f"write {plain}")
    problem = "is not a built-in or installed provider"
    otherwise = "if adapter workers have a package for it, name that in provider.package"
    if meant := next((one for one in known if _is_one_slip_apart(plain, one)), None):
        raise origin.error(path, problem, f"did you mean {meant}? Or, {otherwise}")
    match = closest(name, known, cutoff=0.65)
    origin.warn(path, problem, f"did you mean {match}? Or, {otherwise}" if match else otherwise)


def _is_one_slip_apart(typed: str, name: str) -> bool:
    """One letter is wrong, extra or missing, or two neighbours are swapped."""
    while name and typed[:1] == name[0]:
        typed, name = typed[1:], name[1:]
    swapped = typed[:2][::-1] + typed[2:]
    return typed[1:] in (name, name[1:]) or name[1:] == typed or name == swapped
