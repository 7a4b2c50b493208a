"""What the form shows, what Copy gives and what is submitted are one job."""

import json
import re
from typing import get_args

from playwright.sync_api import expect

from quant.api import recipe
from tests.dashboard.actions import (
    button,
    copied_request,
    drop,
    forgive,
    group,
    heading,
    link,
    shown_job,
)


def submitted(page, project):
    """Presses Quantize, and checks the job against the command that was on show."""
    copied = copied_request(page)
    button(page, "Quantize").click()
    job = project.job(shown_job(page))
    assert {key: job[key] for key in copied} == copied
    return job


def hold(page, collection):
    """Uploads wait in the list that this gives, until they are told to continue."""
    held = []
    page.route(f"**/v1/{collection}", lambda route: held.append(route))
    return held


def test_a_file_that_failed_stops_the_job_until_it_is_removed(page, project, files):
    page.goto(f"{project.address}/new")
    drop(page, "Model", files)  # the two together
    expect(group(page, "Calibration data")).to_contain_text("reading it")
    assert copied_request(page)["dataset_name"] == "data.npz"
    drop(page, "Calibration data", {"broken.npz": b"\x00\x01\x02"})
    expect(group(page, "Calibration data")).to_contain_text("Cannot be used")
    forgive(page, 422)
    for _ in range(2):
        button(page, "Quantize").click()
        expect(button(page, "Remove Calibration data")).to_be_focused()
        expect(button(page, "Copy fewbits command")).to_have_count(0)
        page.reload()
    assert project.get("/v1/jobs").json()["items"] == []

    drop(page, "Calibration data", {"again.npz": files["data.npz"]})
    drop(page, "Model", {"new name.tflite": files["model.tflite"]})
    expect(group(page, "fewbits command")).to_contain_text("'new name.tflite'")
    job = submitted(page, project)
    assert (job["model_name"], job["dataset_name"]) == ("new name.tflite", "again.npz")
    expect(heading(page, "new name.tflite")).to_be_visible()

    project.post(f"/v1/jobs/{job['id']}/cancel")
    project.delete(f"/v1/datasets/{job['dataset_id']}").raise_for_status()
    link(page, "Change and run again").click()
    button(page, "Quantize").click()
    expect(group(page, "Calibration data")).to_contain_text(re.compile("again.npz.*no longer"))
    forgive(page, 404)
    button(page, "Remove Calibration data").click()
    again = submitted(page, project)
    assert (again["dataset_id"], again["rerun_of"]) == (None, job["id"])


def test_a_job_waits_for_every_upload_and_warns_before_it_is_dropped(page, project, files):
    page.goto(f"{project.address}/new")
    models, datasets = hold(page, "models"), hold(page, "datasets")
    drop(page, "Model", {"model.tflite": files["model.tflite"]})
    button(page, "Quantize").click()
    expect(page.get_by_text("The job starts when the upload ends")).to_be_visible()
    drop(page, "Calibration data", {"data.npz": files["data.npz"]})
    expect(group(page, "fewbits command")).to_contain_text("--data data.npz")
    expect(group(page, "curl command")).to_have_count(0)

    warnings = []
    page.on("dialog", lambda dialog: (warnings.append(dialog.message), dialog.dismiss()))
    with page.expect_event("dialog"):
        link(page, "Jobs").click()
    expect(page).to_have_url(re.compile("#/new$"))
    assert "no job will start" in warnings[0]
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', {cancelable: true}))")

    models[0].continue_()
    expect(group(page, "Model")).to_contain_text("reading it")
    datasets[0].continue_()
    assert project.job(shown_job(page))["dataset_name"] == "data.npz"


def test_each_value_is_in_the_job_or_has_an_error_beside_it(page, project, files):
    page.goto(f"{project.address}/new?model={project.upload('model', files['model.tflite'])['id']}")
    size, mean = page.get_by_label("Maximum size"), page.get_by_label("Mean", exact=True)
    more, bits = page.get_by_label("Other fields"), page.get_by_label("Weight bits")
    page.get_by_label("Preprocessing").select_option("imagenet")
    page.get_by_label("Preprocessing").select_option("custom")
    expect(mean).to_have_value("0.485, 0.456, 0.406")
    page.get_by_text("Advanced").click()
    for control, wrong, right in (
        (size, "250,000", "250 kB"),
        (mean, "0,5", "0.1,0.2,0.3"),
        (more, '{"weights": 4}', '{"weights": {"num_bits": 8}, "io": {"input": "uint8"}}'),
    ):
        control.fill(wrong)
        expect(control).to_have_attribute("aria-invalid", "true")
        expect(page.locator(".code")).to_have_count(0)
        control.fill(right)
    expect(bits.locator(":checked")).to_have_text("8 bits")
    expect(page.get_by_label("Input and output type")).to_have_value('{"input":"uint8"}')
    bits.select_option(label="4 bits")
    assert json.loads(more.input_value()) == {"io": {"input": "uint8"}}
    page.get_by_label("Name", exact=True).fill("Überwachung")

    whole = copied_request(page)
    link(page, "Uploads").click()
    expect(heading(page, "Uploads")).to_be_visible()
    page.go_back()
    assert copied_request(page) == whole
    page.reload()
    job = submitted(page, project)
    assert job["name"] == "Überwachung"
    assert job["recipe"] == {
        "io": {"input": "uint8"},
        "weights": {"num_bits": 4},
        "goal": {"max_bytes": 250_000},
        "preprocess": {"scale": 1 / 255, "mean": [0.1, 0.2, 0.3], "std": [0.229, 0.224, 0.225]},
    }
    page.go_back()
    assert copied_request(page) == whole
    button(page, "Start over").click()
    expect(size).to_have_value("")


def test_arrow_keys_only_move_in_the_list_of_uploads(page, project, files):
    project.upload("model", files["model.tflite"], "older.tflite")
    project.upload("model", files["model.tflite"] + b"\0", "newer.tflite")
    page.goto(f"{project.address}/new")
    opener = group(page, "Model").locator("summary")
    opener.press("ArrowDown")
    page.keyboard.press("Escape")
    expect(opener).to_be_focused()
    for key in ("ArrowDown", "ArrowDown", "Enter"):
        page.keyboard.press(key)
    expect(group(page, "Model")).to_contain_text("reading it")
    assert copied_request(page)["model_name"] == "older.tflite"
    expect(button(page, "Remove Model")).to_be_focused()


def test_the_lists_offer_what_the_recipe_takes(page, project):
    page.goto(f"{project.address}/new")
    page.get_by_text("Advanced").click()
    page.get_by_label("Other fields").fill('{"judge": {"a.b": "mask"}}')
    for label, known in {
        "Scheme": get_args(recipe.Scheme),
        "Target": get_args(recipe.TargetName),
        "Oldest runtime": (None, *recipe.RUNTIMES),
        "Input and output type": get_args(recipe.IoType),
        "a.b": (None, *get_args(recipe.Kind)),
    }.items():
        options = page.get_by_role("combobox", name=label).locator("option")
        offered = options.evaluate_all("(all) => all.map((option) => option.value)")
        assert sorted(value.strip('"') for value in offered[1:]) == sorted(known[1:])

    page.get_by_role("combobox", name="a.b").select_option("detections")
    page.get_by_label("Layout of images").select_option(index=1)
    page.get_by_label("Split outputs").check()
    page.get_by_label("Maximum accuracy drop").fill("0.01")
    asked = recipe.parse_recipe(copied_request(page)["recipe"])
    assert (asked.judge, asked.layout) == ({"a.b": "detections"}, "channels-last")
    assert (asked.split_outputs, asked.goal.max_accuracy_drop) == (True, 0.01)
