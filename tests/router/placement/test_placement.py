import random
from array import array
from itertools import permutations

from msgspec.structs import replace

from baton_router.fleet.affinity import Affinity
from baton_router.fleet.view import FleetView
from baton_router.fleet.worker_state import WorkerState
from baton_router.placement.planner import RoutePlanner
from baton_router.placement.scoring import Group, MatchedPrompt, place
from baton_shared.sampling import ReasoningBudget, Sampling
from baton_shared.wire.capabilities import CAPABILITIES
from baton_shared.wire.messages import BlockCounts, CacheFormat, Serving, StartRequest, Status

BLOCK = 64


def make_worker(slot, role="generation", weights="w", **status):
    worker = WorkerState(f"{role}-{slot}", role, slot)
    worker.update_serving(Serving(CacheFormat(weights, "float32", BLOCK, ()), 8192, 30, version_of="one model"))
    worker.update_status(Status("ready", **{"compute_rate": 1000.0, "fetch_rate": 20_000.0} | status))
    return worker


def placed(workers, matches, turn=0, computes=True, generates=False):
    group = Group(workers)
    return place(
        MatchedPrompt(100 * BLOCK, BLOCK, matches, 101), group, group, turn, computes=computes, generates=generates
    )


def test_the_longest_match_wins_among_idle_workers():
    best = placed([make_worker(slot) for slot in range(3)], [(90, 0b010), (40, 0b100)])
    assert (best.worker.slot, best.num_local, best.num_to_compute, best.source) == (1, 90 * BLOCK, 10 * BLOCK, None)


def test_a_long_queue_sends_the_request_to_a_worker_that_fetches_the_prefix():
    best = placed([make_worker(0, queued_tokens=50_000), make_worker(1)], [(90, 0b01)])
    assert (best.worker.slot, best.source.slot, best.num_to_compute) == (1, 0, 10 * BLOCK)


def test_a_prefix_is_computed_where_fetching_is_much_slower():
    best = placed(
        [make_worker(0, queued_tokens=50_000, fetch_rate=100.0), make_worker(1, fetch_rate=100.0)], [(90, 0b01)]
    )
    assert (best.worker.slot, best.source, best.num_to_compute) == (1, None, 100 * BLOCK)


def test_a_queue_is_judged_by_its_workers_rate():
    workers = [
        make_worker(0, queued_tokens=1000, compute_rate=100.0),
        make_worker(1, queued_tokens=4000, compute_rate=1000.0),
    ]
    assert placed(workers, []).worker.slot == 1


def test_idle_workers_take_turns_whatever_their_measured_rates():
    workers = [make_worker(slot, compute_rate=rate) for slot, rate in enumerate([900.0, 1100.0, None])]
    assert [placed(workers, [], turn).worker.slot for turn in range(3)] == [0, 1, 2]


def test_generation_goes_to_the_worker_with_fewer_sequences():
    assert (
        placed([make_worker(0, running=9), make_worker(1, running=2)], [], computes=False, generates=True).worker.slot
        == 1
    )


def test_the_holder_is_found_in_a_fleet_of_a_thousand():
    workers = [make_worker(slot) for slot in range(1000)]
    assert {
        placed(workers, [(90, 1 << 777), (1, 2**1000 - 1 - (1 << 777))], turn).worker.slot for turn in range(50)
    } == {777}


def test_the_phases_go_to_like_workers_and_an_answer_stays_on_its_weights():
    view = FleetView()
    view.regroup(
        [make_worker(0, "context", "old"), make_worker(1, "generation", "new"), make_worker(2, "generation", "old")]
    )
    routes = {}
    for weights in ("old", "new", "gone"):
        planner = RoutePlanner(view, bytes(32), array("I", range(200)), 0, may_skip_context=False)
        planner.weights = weights
        routes[weights] = (route := planner.route()) and (route.mode, route.generation.worker.slot)
    assert routes == {"old": ("split", 2), "new": ("alone", 1), "gone": None}


def test_the_mirror_matches_what_workers_hold():
    draw, affinity = random.Random(0), Affinity()
    hints = [bytes([number]) for number in range(12)]
    held = {slot: set() for slot in range(70)}
    for _ in range(2000):
        slot, some = draw.choice([0, 1, 2, 69]), set(draw.sample(hints, draw.randint(0, 6)))
        if draw.random() < 0.2:
            held[slot] = some
            affinity.replace(slot, some)
        else:
            evicted = {hint for hint in held[slot] - some if draw.random() < 0.8}
            affinity.update(slot, some, evicted)
            held[slot] = (held[slot] | some) - evicted
        lengths = {slot: length for length, holders in affinity.match(hints) for slot in held if holders >> slot & 1}
        assert lengths == {slot: max(some)[0] + 1 for slot, some in held.items() if some}


def test_an_expectation_lapses_unless_the_worker_confirms_it():
    affinity = Affinity()
    affinity.expect(3, [b"a", b"b"])
    assert affinity.match([b"a", b"b"]) == [(2, 0b1000)]
    affinity.update(3, [b"a"], [])
    for _ in range(11):
        affinity.tick()
    assert affinity.match([b"a", b"b"]) == [(1, 0b1000)]


def test_a_request_leaves_a_worker_that_failed_on_it_if_there_is_another():
    view, workers = FleetView(), [make_worker(0), make_worker(1, running=50)]
    view.regroup(workers)
    planner = RoutePlanner(view, bytes(32), array("I", range(200)), 0, may_skip_context=False)
    chosen = []
    for _ in range(3):
        chosen.append(planner.route().generation.worker)
        planner.suspects.add(chosen[-1])
    assert chosen == [workers[0], workers[1], workers[0]]


def test_the_next_turn_finds_an_answer_before_its_worker_reports_it():
    view = FleetView()
    view.regroup(workers := [make_worker(0), make_worker(1)])
    planner = RoutePlanner(view, bytes(32), array("I", range(100)), 0, may_skip_context=False)
    planner.route()
    planner.expect_answer(workers[1], list(range(100, 330)))
    placed = RoutePlanner(view, bytes(32), array("I", range(340)), 0, may_skip_context=False).route().generation
    assert (placed.worker, placed.num_to_compute) == (workers[1], 20)


def test_a_worker_that_refused_a_prompt_is_no_source_for_it():
    view = FleetView()
    view.regroup([make_worker(0), make_worker(1)])
    planner = RoutePlanner(view, bytes(32), array("I", range(200)), 0, may_skip_context=False)
    planner.expect(route := planner.route(), route.generation)
    planner.avoid(route.generation.worker)
    assert planner.route().generation.num_to_compute == 200


def test_generation_goes_to_the_worker_with_shorter_contexts():
    workers = [make_worker(0, running=3, context_tokens=200_000), make_worker(1, running=4, context_tokens=4000)]
    assert placed(workers, [], computes=False, generates=True).worker.slot == 1


def test_a_prefix_that_running_sequences_share_needs_no_room():
    worker = make_worker(0, running=3, blocks=BlockCounts(total=120, free=20, active=100))
    assert [placed([worker], matches, generates=True).has_room for matches in ([], [(90, 1)])] == [False, True]


def test_a_request_goes_only_to_workers_that_know_its_fields():
    view, (old, old_context, new) = FleetView(), [make_worker(0), make_worker(1, "context"), make_worker(2, running=50)]
    new.update_serving(replace(new.serving, capabilities=CAPABILITIES))

    def route(**sampling):
        planner = RoutePlanner(view, bytes(32), array("I", range(200)), 0, may_skip_context=False)
        sampling = Sampling(max_tokens=9, **sampling)
        planner.request = StartRequest(request_id="", phase="both", prompt=b"", outputs={}, sampling=sampling, root=b"")
        return (route := planner.route()) and (route.mode, route.generation.worker)

    budget = ReasoningBudget(5, (), (7,))
    view.regroup([old, old_context, new])
    assert [route(top_k=3), route(reasoning_budget=budget)] == [("split", old), ("alone", new)]
    view.regroup([old, old_context])
    assert route(reasoning_budget=budget) is None


def test_routers_agree_on_the_weights_whatever_the_order_of_their_workers():
    claims = [("first", None, 1), ("stray", None, 2), ("third", "second", 3), ("second", "FIRST", 4), ("x", "stray", 5)]
    workers = [make_worker(slot, weights=weights) for slot, (weights, _, _) in enumerate(claims)]
    for worker, (_, version_of, since) in zip(workers, claims, strict=True):
        worker.update_serving(replace(worker.serving, version_of=version_of, since=since))
    for order in permutations(workers):
        (view := FleetView()).regroup(order)
        assert {cohort.format.weights for cohort in view.cohorts} == {"first", "second", "third"}

    workers[0].status = None  # A worker that is out of reach does not let another model in.
    (view := FleetView()).regroup(workers[:2])
    assert view.cohorts == []


def test_noise_is_not_served_while_real_weights_load():
    view, loading = FleetView(), WorkerState("loading", "generation", 1)
    loading.update_status(Status(loads_real_weights=True))
    view.regroup([make_worker(0, weights="simulated"), loading])
    assert view.cohorts == []
