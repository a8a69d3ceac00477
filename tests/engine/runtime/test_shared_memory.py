from h3gen.engine.measure.timing import StageTimer
from h3gen.engine.runtime.memory import Footprint, SharedMemory


def test_a_peak_leaves_out_what_other_turns_keep(cpu, monkeypatch):
    allocations = [7]
    monkeypatch.setattr(SharedMemory, "_allocated", lambda self: sum(allocations))
    monkeypatch.setattr(StageTimer, "_take_peak", lambda self: sum(allocations))
    memory = SharedMemory(cpu)

    def peak(name, weights, lasting=0):
        timer = StageTimer(cpu, memory.foreign_bytes)
        with memory.turn(), timer.stage("decode"):
            memory.keep(name, Footprint(working=0), lambda: allocations.append(weights))
            allocations.append(lasting)
        return timer.report()["decode"]["peak_bytes"]

    assert [peak("a", 100, lasting=20), peak("b", 3000), peak("a", 100)] == [127, 3007, 127]
    memory.drop("b")
    allocations.remove(3000)
    assert peak("a", 100) == 127
