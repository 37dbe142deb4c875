"""A launch from its request to the provider's answer."""

from controlplane.events import log, orders
from controlplane.events.results import CreateResult, CreateStarted, SetUpResult
from controlplane.model.lifecycle import NodeState
from controlplane.model.machine import Failure, Machine
from controlplane.planner.problem import Purchase
from controlplane.reconcile.backoff import record_failure, retry_time
from controlplane.reconcile.turn import Turn
from controlplane.state.records import Launch, Node

ANSWER_DEADLINE_S = 1800
ATTEMPTS_WHILE_THROTTLED = 5
SET_UP_RETRY_S = 10


def request_launch(turn: Turn, purchase: Purchase, count: int) -> None:
    asks = [ask for key in purchase.serves if (ask := turn.cluster.find_ask(key))]
    event = log.LaunchRequested(
        launch_id=turn.journal.new_id(),
        node_type=purchase.node_type,
        count=count,
        serves=purchase.serves,
        reason=purchase.reason,
        considered=purchase.considered,
    )
    parent, *links = list(dict.fromkeys(ask.trace for ask in asks if ask.trace)) or [""]
    turn.emit_traced(event, parent, links)
    turn.journal.batch.opened_launches.append(event.launch_id)
    _order_create(turn, turn.cluster.launches[event.launch_id])
    turn.wake(turn.now + ANSWER_DEADLINE_S)


def _order_create(turn: Turn, launch: Launch) -> None:
    turn.order(
        orders.CreateMachines,
        config_hash=launch.config_hash,
        trace=launch.trace,
        launch_id=launch.id,
        node_type=launch.node_type,
        count=launch.count,
        head_address=launch.head_address,
    )


def cancel_launch(turn: Turn, launch: Launch, reason: str) -> None:
    if not launch.cancelled:
        turn.emit(log.LaunchCancelled(launch_id=launch.id, reason=reason), launch.trace)
        turn.journal.batch.cancelled_launches.append(launch.id)


def open_launches(turn: Turn) -> list[Launch]:
    cluster = turn.cluster
    unanswered = (node.launch_id for node in cluster.nodes.values() if node.machine is None)
    return [cluster.launches[launch_id] for launch_id in dict.fromkeys(unanswered)]


def follow_up_launches(turn: Turn) -> None:
    """Repeats the create calls that are due, and gives up on those that never get an answer."""
    cluster = turn.cluster
    brake = turn.state.brake(cluster)
    for launch in open_launches(turn):
        if brake:
            cancel_launch(turn, launch, brake)
        if turn.is_due(launch.requested_at + ANSWER_DEADLINE_S):
            _abandon(turn, launch, f"no answer came in {ANSWER_DEADLINE_S // 60} minutes")
        elif launch.retry_at is None or not turn.is_due(launch.retry_at):
            continue
        elif launch.cancelled and not launch.uncertain:
            _close(turn, launch, "cancelled", launch.cancelled)
        elif cluster.deletion or (not brake and cluster.head.silent_since is None):
            turn.emit(log.WorkRetried(subject=launch.id), launch.trace)
            _order_create(turn, launch)


def accept_create_started(turn: Turn, result: CreateStarted) -> None:
    cluster = turn.cluster
    if cluster.is_open(result.launch_id):
        nodes = _unanswered_nodes(turn, cluster.launches[result.launch_id])
        turn.move((node for node in nodes if node.state == "requested"), "launching")


def accept_create_result(turn: Turn, result: CreateResult) -> None:
    if not turn.cluster.is_open(result.launch_id):
        # A repeat, or too late. The sweep adopts whatever machines it does not know.
        if result.machines:
            turn.desk.sweep.ask_now()
        return
    launch, failure = turn.cluster.launches[result.launch_id], result.failure
    if result.outcome == "withdrawn":
        _close(turn, launch, "cancelled", launch.cancelled)
    elif result.outcome == "abandoned":
        _abandon(turn, launch, "the outcome of its create call is unknown, and no machine showed")
    elif failure and not result.machines and _is_worth_repeating(launch, failure):
        retry_at = retry_time(turn, launch.attempts)
        event = log.WorkPostponed(subject=launch.id, failure=failure, retry_at=retry_at)
        turn.emit(event, result.trace)
    else:
        _settle(turn, launch, result)


def _is_worth_repeating(launch: Launch, failure: Failure) -> bool:
    if failure.remedy == "try_another_type":
        return False
    # Throttling or a bad key says nothing of what an earlier call made.
    if launch.uncertain or failure.remedy == "outcome_unknown":
        return True
    return failure.remedy == "retry_later" and launch.attempts < ATTEMPTS_WHILE_THROTTLED


def _settle(turn: Turn, launch: Launch, result: CreateResult) -> None:
    distinct = {machine.id: machine for machine in result.machines}
    machines = dict(zip(launch.node_ids(), distinct.values(), strict=False))
    if machines:
        # A provider that restarts stopped machines gives out their ids again.
        ending = (node for node in turn.cluster.nodes.values() if node.state == "terminating")
        turn.move([n for n in ending if n.machine and n.machine.id in distinct], "gone")
        turn.emit_traced(log.MachinesCreated(launch_id=launch.id, machines=machines), result.trace)
        for node_id, machine in machines.items():
            start_set_up(turn, turn.cluster.nodes[node_id], machine)
    shortage = f"the provider gave {len(machines)} of {launch.count} machines"
    failure = result.failure or Failure(remedy="try_another_type", message=shortage)
    if missing := _unanswered_nodes(turn, launch):
        record_failure(turn, missing, failure, result.trace)
    _close(turn, launch, "failed", failure.message)


def _abandon(turn: Turn, launch: Launch, reason: str) -> None:
    if launch.last_failure:
        reason += f" ({launch.last_failure.message})"
    failure = Failure(remedy="outcome_unknown", message=f"the launch was abandoned: {reason}")
    record_failure(turn, _unanswered_nodes(turn, launch), failure)
    _close(turn, launch, "abandoned", reason)
    # Its machines may exist after all, and must be counted before others are bought.
    turn.desk.sweep.require(turn.now)


def _close(turn: Turn, launch: Launch, to: NodeState, reason: str) -> None:
    turn.move(_unanswered_nodes(turn, launch), to, reason)
    turn.journal.batch.closed_launches.append(launch.id)


def _unanswered_nodes(turn: Turn, launch: Launch) -> list[Node]:
    nodes = (turn.cluster.nodes.get(node_id) for node_id in launch.node_ids())
    return [node for node in nodes if node and node.machine is None]


def start_set_up(turn: Turn, node: Node, machine: Machine) -> None:
    if not machine.needs_setup:
        return
    launch = turn.cluster.launches.get(node.launch_id)
    turn.order(
        orders.SetUpMachine,
        config_hash=launch.config_hash if launch else turn.cluster.spec.config_hash,
        trace=turn.launch_trace(node.launch_id),
        node=node.id,
        machine=machine,
        head_address=turn.cluster.head_address,
    )


def accept_set_up_result(turn: Turn, result: SetUpResult) -> None:
    node, failure = turn.cluster.nodes.get(result.node), result.failure
    if failure is None or node is None or node.state != "booting" or node.failure:
        return
    if failure.remedy in ("retry_later", "outcome_unknown"):
        retry_at = turn.now + turn.journal.jittered(SET_UP_RETRY_S)
        turn.emit(log.WorkPostponed(subject=node.id, failure=failure, retry_at=retry_at))
    else:
        record_failure(turn, [node], failure, result.trace)
