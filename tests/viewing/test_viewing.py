"""Images and HTML pages show the clouds from one camera, for any position, scale and name."""

import html
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pyproj
import pytest
import trimesh
from PIL import Image
from shapes import CUBE, SPHERE

import pointup
from pointup import PointCloud
from pointup.cli.app import main
from pointup.errors import InputError
from pointup.viewing import Camera, view
from pointup.viewing.colors import (
    CLASS_PALETTE,
    GENERATED_COLOR,
    INPUT_COLOR,
    MISSING_COLOR,
    SCALAR_COLORMAP,
    compute_colors,
)
from pointup.viewing.scene import Geometry, build_scene

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
SPHERE_POINTS = SPHERE.sample_random(20_000, np.random.default_rng(0))
UTM_OFFSET = np.array([500_000, 5_400_000, 100])
RED, BLUE, UP = (255, 0, 0), (0, 0, 255), np.array([0, 0, 1])
TITLE_HEIGHT = 20  # pixels, in a small image


@pytest.fixture(autouse=True)
def work_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pointup.write("sphere.ply", SPHERE_POINTS[:500])


def render_panels(*clouds, **options):
    """Return a (rows, columns, 3) panel for each cloud, without its title."""
    view(dict(enumerate(clouds)), "image.png", size=200, overwrite=True, **options)
    return np.hsplit(np.asarray(Image.open("image.png"), int)[TITLE_HEIGHT:], len(clouds))


def compute_foreground_mask(panel):
    return panel.min(axis=2) < 250


def make_colored_cloud(points, colors):
    return PointCloud(points, {"color": np.broadcast_to(colors, points.shape).astype(np.uint8)})


def build_layers(*clouds, max_point_count=10**6, **camera_options):
    named_clouds = {str(index): Geometry(cloud) for index, cloud in enumerate(clouds)}
    return build_scene(named_clouds, "auto", Camera(**camera_options), max_point_count).layers


def test_view_shares_camera_and_point_size_between_clouds():
    panels = render_panels(SPHERE_POINTS, SPHERE_POINTS / 2, SPHERE_POINTS[:300], color="plain")
    full, half, sparse = map(compute_foreground_mask, panels)
    assert full.any(axis=0).sum() == pytest.approx(2 * half.any(axis=0).sum(), rel=0.03)
    assert sparse.any(axis=0).sum() == pytest.approx(full.any(axis=0).sum(), rel=0.05)
    assert sparse.sum() < 0.3 * full.sum()


def test_view_occludes_far_side_and_shades_by_slope():
    cloud = make_colored_cloud(SPHERE_POINTS, np.where(SPHERE_POINTS[:, 1:2] < 0, RED, BLUE))
    (front,), (back,) = (
        render_panels(cloud, camera=Camera(turn=turn, tilt=0, point_size=2)) for turn in (0, 180)
    )
    center = np.s_[80:120, 80:120]
    assert front[center][..., 0].mean() > 200 > 10 > front[center][..., 2].mean()
    assert back[center][..., 2].mean() > 200
    assert front[90:110, 180:186, 0].mean() < 0.8 * front[center][..., 0].mean()


@pytest.mark.parametrize("up", ["x", "y", "z", "-x", "-y", "-z"])
def test_camera_up_axis_points_up(up):
    heights = SPHERE_POINTS[:, "xyz".index(up[-1]), None] * (-1 if up[0] == "-" else 1)
    cloud = make_colored_cloud(SPHERE_POINTS, np.where(heights > 0, RED, BLUE))
    (panel,) = render_panels(cloud, camera=Camera(up=up, tilt=0))
    assert panel[40:60, 80:120].mean(axis=(0, 1)).argmax() == 0
    assert panel[140:160, 80:120].mean(axis=(0, 1)).argmax() == 2


def test_view_is_invariant_to_position_units_and_outliers():
    (expected,) = render_panels(SPHERE_POINTS, color="plain")
    geographic = PointCloud(SPHERE_POINTS / [55_800, 111_412, 1] + [10, 60, 0], crs=pyproj.CRS(4326).to_wkt())
    for cloud in (SPHERE_POINTS + UTM_OFFSET, 1e-9 * SPHERE_POINTS, geographic):
        (actual,) = render_panels(cloud, color="plain")
        assert np.abs(actual - expected).mean() < 1
    outliers = [[1e4, 0, 0], [0, 0, -1e30], [np.nan] * 3]
    (actual,) = render_panels(np.vstack([SPHERE_POINTS, outliers]), color="plain")
    assert compute_foreground_mask(actual).sum() == pytest.approx(
        compute_foreground_mask(expected).sum(), rel=0.02
    )


@pytest.mark.parametrize(
    "points", [SPHERE_POINTS[:1], SPHERE_POINTS[:3], np.ones((50, 3)), np.outer(range(50), UP)]
)
def test_view_renders_degenerate_clouds(points):
    assert compute_foreground_mask(render_panels(points, color="plain")[0]).any()


def test_scene_subsamples_large_clouds_equally_and_reports_it():
    points = np.random.default_rng(0).random((600_000, 3))
    clouds = (PointCloud(points[:count]) for count in (None, 300_000, 50))
    large, half, small = build_layers(*clouds, max_point_count=300_000)
    assert [len(large.points), len(half.points)] == pytest.approx([300_000, 150_000], rel=0.01)
    assert (large.caption, small.caption) == ("600,000 points, 50% shown", "50 points")


def test_scene_rotates_depth_image_upright():
    x, y = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 2000))
    (layer,) = build_layers(PointCloud(np.column_stack([x, y, np.ones(2000)]) * (2 + x[:, None])))
    assert np.corrcoef(layer.points[:, 2], y)[0, 1] < -0.9


def test_scene_removes_ceiling_of_room_but_not_top_of_box():
    azimuth, elevation = np.random.default_rng(0).uniform([[0], [-0.9]], [[2 * np.pi], [1.57]], (2, 5000))
    rays = np.column_stack(
        [np.cos(elevation) * np.cos(azimuth), np.cos(elevation) * np.sin(azimuth), np.sin(elevation)]
    )
    room = PointCloud(rays * ([5, 4, 1.5] / np.abs(rays)).min(axis=1, keepdims=True))
    box = PointCloud(CUBE.sample_random(5000, np.random.default_rng(0)))
    (cropped_room,) = build_layers(room)
    assert "ceiling cut off" in cropped_room.caption
    assert len(cropped_room.points) <= np.sum(room.points[:, 2] < 1.4)
    assert len(build_layers(room, ceiling=True)[0].points) == len(build_layers(box)[0].points) == 5000
    cropped_box, raised_box = build_layers(box, PointCloud(box.points + 9), ceiling=False)
    assert len(raised_box.points) == 0 < len(cropped_box.points) < 4200


def test_compute_colors_uses_one_scale_and_legend():
    points = np.outer(np.arange(101), UP)
    attributes = {
        "intensity": points[:, 2],
        "classification": 2 + 4 * (points[:, 2] > 50),
        "synthetic": points[:, 2] > 50,
        "color": np.zeros((101, 3), "u2"),
    }
    clouds = [PointCloud(points[:51]), PointCloud(points, attributes)]

    (short_colors, tall_colors), legend = compute_colors(clouds, "auto", UP)
    assert np.array_equal(short_colors, tall_colors[:51])
    assert legend[:2] == ("height", ["0.5", "99"])
    assert compute_colors(clouds[1:], "auto", UP)[1].title == "height"  # its colors are all black
    (missing_colors, intensity_colors), _ = compute_colors(clouds, "intensity", UP)
    assert (missing_colors == MISSING_COLOR).all()
    assert len(np.unique(intensity_colors, axis=0)) > 90
    (_, class_colors), legend = compute_colors(clouds, "class", UP)
    assert np.array_equal(class_colors[[0, -1]], [CLASS_PALETTE[2], CLASS_PALETTE[6]])
    assert legend.labels == ["2 ground", "6 building"]
    (input_colors, mixed_colors), _ = compute_colors(clouds, "new", UP)
    actual = [input_colors[0], mixed_colors[0], mixed_colors[-1]]
    assert np.array_equal(actual, [INPUT_COLOR, INPUT_COLOR, GENERATED_COLOR])


def test_compute_colors_brightens_dark_scan_only_in_auto_mode():
    dark_cloud = PointCloud(SPHERE_POINTS[:1], {"color": np.array([[20, 10, 0]], np.uint16) * np.uint16(257)})
    assert compute_colors([dark_cloud], "rgb", UP)[0][0].tolist() == [[20, 10, 0]]
    assert compute_colors([dark_cloud], "auto", UP)[0][0][0, 0] > 100


def test_compute_colors_scales_uncertainty_from_zero():
    cloud = PointCloud(SPHERE_POINTS[:101], {"uncertainty": np.linspace(1, 2, 101)})
    (colors,), legend = compute_colors([cloud], "uncertainty", UP)
    assert legend[:2] == ("uncertainty", ["0", "1.99"])
    assert np.allclose(colors[[0, -1]], [SCALAR_COLORMAP[2], SCALAR_COLORMAP[-1]], atol=2)


def test_view_wraps_long_legend():
    heights = []
    for class_count in (1, 10):
        cloud = PointCloud(SPHERE_POINTS, {"classification": np.arange(20_000) % class_count})
        heights.append(len(render_panels(cloud, color="class")[0]))
    assert heights[1] >= heights[0] + 3 * TITLE_HEIGHT


def test_scene_crops_to_bounds_before_subsampling():
    points = np.random.default_rng(0).random((400_000, 3)) * [10, 10, 0.1] + UTM_OFFSET
    bounds = (500_002, 5_400_003, 500_003, 5_400_004)
    (layer,) = build_scene({"": Geometry(PointCloud(points))}, "plain", Camera(), 1000, bounds).layers
    assert len(layer.points) == np.sum(np.abs(points[:, :2] - [500_002.5, 5_400_003.5]).max(axis=1) <= 0.5)
    assert np.ptp(layer.points[:, 0]) > 0.7  # the region fills the frame


@pytest.mark.parametrize("suffix", [".ply", ".obj", ".stl", ".glb"])
def test_view_command_renders_mesh_as_surface(suffix):
    trimesh.creation.box([2, 2, 2]).export(f"box{suffix}")
    options = ["--output", "box.png", "--color", "plain", "--turn", "45", "--tilt", "0", "--size", "200"]
    assert main(["view", f"box{suffix}", *options]) == 0
    panel = np.asarray(Image.open("box.png"), int)[TITLE_HEIGHT:]
    mask = compute_foreground_mask(panel)
    width, height = mask.any(axis=0).sum(), mask.any(axis=1).sum()
    assert width / height == pytest.approx(2**0.5, rel=0.03)
    assert mask.sum() == pytest.approx(width * height, rel=0.02)
    assert panel[70, 50].sum() > 1.2 * panel[70, 150].sum()  # the light comes from the left


def make_colored_sphere_mesh():
    mesh = trimesh.creation.icosphere(2)
    mesh.visual.vertex_colors = np.where(mesh.vertices[:, 1:2] < 0.01, RED, BLUE).astype(np.uint8)
    return mesh


def test_view_occludes_far_side_of_colored_mesh():
    mesh = make_colored_sphere_mesh()
    (front,), (back,) = (render_panels(mesh, camera=Camera(turn=turn, tilt=0)) for turn in (0, 180))
    assert front[80:120, 80:120, 0].min() > 150 > front[80:120, 80:120, 2].max()
    assert back[80:120, 80:120, 2].min() > 150 > back[80:120, 80:120, 0].max()
    mesh.export("mesh.ply")
    assert (
        main(["view", "mesh.ply", "--output", "file.png", "--turn", "0", "--tilt", "0", "--size", "200"]) == 0
    )
    assert np.abs(np.asarray(Image.open("file.png"), int)[TITLE_HEIGHT:] - front).mean() < 1


def test_view_command_colors_by_distance_to_mesh():
    trimesh.creation.icosphere(3).export("truth.ply")
    pointup.write("scaled.ply", 1.1 * SPHERE_POINTS[:500])
    assert main(["view", "sphere.ply", "scaled.ply", "--mesh", "truth.ply", "--output", "error.png"]) == 0
    near, far = np.hsplit(np.asarray(Image.open("error.png"), int)[40:-40], 2)
    assert near[compute_foreground_mask(near)].mean(axis=0).argmax() == 2
    assert far[compute_foreground_mask(far)].mean(axis=0).argmax() == 0


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("sphere.ply --output old.png", "already exists"),
        ("sphere.ply --output sphere.ply --overwrite", ".png or .html"),
        ("sphere.ply --output absent/new.png", "does not exist"),
        ("sphere.ply absent.ply --output old.png --overwrite", "absent.ply"),
        ("sphere.ply --output old.png --overwrite --color class", "classification"),
        ("sphere.ply --output new.png --color rgb", "colors"),
        ("sphere.ply --output new.png --color unknown", "height"),
        ("sphere.ply --output new.png --color error", "--mesh"),
        ("sphere.ply --output new.png --color new --mesh sphere.ply", "cannot be combined"),
        ("sphere.ply --output new.png --color uncertainty", "'uncertainty'"),
        ("sphere.ply --output new.png --bounds 1,2,3", "XMIN,YMIN,XMAX,YMAX"),
        ("sphere.ply --output new.png --bounds 1,0,0,1", "xmin < xmax"),
        ("sphere.ply --output new.png --bounds 5,5,6,6", "no points within bounds; its extent is -0.9"),
        ("sphere.ply --output new.png --up w", "-z"),
        ("sphere.ply --output new.png --zoom nan", "zoom"),
        ("sphere.ply --output new.png --size 5", "pixels"),
    ],
)
def test_view_command_rejects_bad_arguments_without_writing(arguments, expected_message, capsys):
    Path("old.png").write_text("original")
    assert main(["view", *arguments.split()]) == 1
    assert expected_message in capsys.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["old.png", "sphere.ply"]
    assert Path("old.png").read_text() == "original"


def test_view_names_empty_cloud():
    with pytest.raises(InputError, match="empty: has no points"):
        view({"sphere": SPHERE_POINTS, "empty": SPHERE_POINTS[:0]}, "image.png")


def test_view_command_opens_browser_without_output(monkeypatch, tmp_path, capsys):
    opened_urls = []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("webbrowser.open", lambda url: opened_urls.append(url) or len(opened_urls) == 1)
    assert main(["view", "sphere.ply"]) == 0
    (page_path,) = tmp_path.glob("*/*.html")
    assert opened_urls == [page_path.as_uri()]
    assert '"sphere.ply"' in page_path.read_text()
    assert main(["view", "sphere.ply"]) == 1
    assert "no browser" in capsys.readouterr().err


PAGE_TEST_HARNESS = """
const results = {};
function countRedAndBluePixels() {
  const pixels = new Uint8Array(4 * canvas.width * canvas.height);
  gl.readPixels(0, 0, canvas.width, canvas.height, gl.RGBA, gl.UNSIGNED_BYTE, pixels);
  const count = (a, b) => pixels.filter((_, i) => i % 4 == 0 && pixels[i + a] > pixels[i + b] + 50).length;
  return [count(0, 2), count(2, 0)];
}
"""


def run_page_script(page_path, script):
    """Run `script` at the end of a page in headless Chromium, and return the `results` that it fills."""
    # It joins the page's own script: between two scripts, the browser may present and clear the canvas.
    before, *after = page_path.read_text("utf-8").rpartition("</script>")
    epilogue = "document.body.textContent = JSON.stringify(results);"
    page_path.write_text("".join([before, PAGE_TEST_HARNESS, script, epilogue, *after]), "utf-8")

    flags = "--headless --use-angle=swiftshader --enable-unsafe-swiftshader --window-size=900,600 --dump-dom"
    flags += " --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        CHROMIUM,
        *flags.split(),
        f"--user-data-dir={page_path.parent / 'profile'}",
        page_path.as_uri(),
    ]
    document = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search(r"<body>(.*)</body>", document, re.DOTALL)[1]))


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_page_switches_clouds_orbits_and_keeps_names_as_text(tmp_path):
    name = "</script><!--<b>\"'&amp; $script <img src=x> 点.laz"
    points, colors = SPHERE_POINTS + UTM_OFFSET, np.where(SPHERE_POINTS[:, 1:2] < 0, RED, BLUE)
    clouds = {
        name: make_colored_cloud(points[:300], colors[:300]),
        "dense": make_colored_cloud(points, colors),
    }
    page_path = view(clouds, tmp_path / "page.html", camera=Camera(turn=0, tilt=0, point_size=1.5))
    assert "http:" not in page_path.read_text()
    assert "https:" not in page_path.read_text()

    script = """
    results.initial = countRedAndBluePixels();
    document.querySelectorAll("button")[1].click();
    results.clicked = countRedAndBluePixels();
    canvas.dispatchEvent(new PointerEvent("pointerdown", {clientX: 0}));
    dispatchEvent(new PointerEvent("pointermove", {clientX: 450, buttons: 1}));
    results.dragged = countRedAndBluePixels();
    canvas.dispatchEvent(new WheelEvent("wheel", {deltaY: 350}));
    results.zoomed = countRedAndBluePixels();
    canvas.dispatchEvent(new MouseEvent("dblclick"));
    dispatchEvent(new KeyboardEvent("keydown", {key: " "}));
    results.reset = countRedAndBluePixels();
    results.buttons = [...document.querySelectorAll("button")].map((button) => button.textContent);
    results.markupCount = document.querySelectorAll("b, img").length;
    """
    actual = run_page_script(page_path, script)

    assert actual["buttons"] == [f"{name}: 300 points", "dense: 20,000 points"]
    assert actual["markupCount"] == 0
    (front_red, front_blue), (back_red, back_blue) = actual["clicked"], actual["dragged"]
    assert front_red > 5 * front_blue
    assert front_red > 5 * actual["initial"][0] > 0
    assert back_blue > 5 * back_red
    assert actual["zoomed"][1] == pytest.approx(back_blue / 4, rel=0.2)
    assert actual["reset"] == actual["initial"]


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_page_switches_color_modes_and_renders_meshes(tmp_path):
    cloud = make_colored_cloud(SPHERE_POINTS, RED)
    cloud.attributes["classification"] = np.full(len(cloud), 9)
    clouds = {"cloud": cloud, "mesh": make_colored_sphere_mesh()}
    page_path = view(clouds, tmp_path / "page.html", camera=Camera(turn=0, tilt=0, point_size=1.5))
    script = """
    const menu = document.querySelector("select");
    results.modes = [...menu.options].map((option) => option.value);
    results.cloud = countRedAndBluePixels();
    dispatchEvent(new KeyboardEvent("keydown", {key: "2"}));
    results.mesh = countRedAndBluePixels();
    dispatchEvent(new KeyboardEvent("keydown", {key: "1"}));
    menu.value = "class";
    menu.dispatchEvent(new Event("change"));
    results.water = countRedAndBluePixels();
    results.legend = document.querySelector("#legend").textContent;
    dispatchEvent(new KeyboardEvent("keydown", {key: "c"}));
    results.nextMode = menu.value;
    """
    actual = run_page_script(page_path, script)
    assert actual["modes"] == ["auto", "rgb", "height", "class", "plain"]
    assert actual["mesh"][0] == pytest.approx(actual["cloud"][0], rel=0.1)
    assert actual["water"][1] > 0.5 * actual["cloud"][0] > actual["water"][0]
    assert (actual["legend"], actual["nextMode"]) == ("9 water", "plain")
