from dataclasses import replace

from h3gen.pipelines import Request, load

from .. import layouts, media


def test_a_notice_about_references_does_not_outlive_its_request(tiny_model, tmp_path):
    transformer = layouts.write(tmp_path / "h3_fl2va.safetensors", layouts.fused_transformer(tiny_model))
    media.picture(tmp_path / "fox.png", 64, 64)
    pipeline, plain = load(tiny_model, transformer=transformer), Request(prompt="a fox", size="64x64", frames=5)
    records = [pipeline.plan(request) for request in (replace(plain, references=[tmp_path / "fox.png"]), plain)]
    assert ["meant for Ref2VA" in str(record["warnings"]) for record in records] == [True, False]
