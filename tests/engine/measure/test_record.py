from h3gen.engine.measure import record


def test_triton_is_named_whichever_distribution_holds_it(cpu, monkeypatch):
    monkeypatch.setattr(record, "version", {"triton-windows": "3.6.0"}.get)
    assert record.environment(cpu)["triton"] == "3.6.0"
