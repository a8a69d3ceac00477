from types import SimpleNamespace

from h3gen.engine import timing


def test_inner_stages_and_compiling_are_booked_apart(cpu, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(timing, "compile_clock", timing.CompileClock())
    timer = timing.StageTimer(cpu)
    clock.now += 100  # outside every stage
    with timer.stage("write"):
        clock.now += 1
        with timer.stage("decode"):
            clock.now += 10
            timing.compile_clock.seconds += 4
        clock.now += 2
    seconds = {name: stage["seconds"] for name, stage in timer.report().items() if stage["seconds"]}
    assert seconds == {"write": 3, "decode": 6, "compile": 4}
