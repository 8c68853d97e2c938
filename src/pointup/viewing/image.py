"""Layout of a scene as an image: a titled panel for each layer, and the legend below."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pointup.viewing.camera import compute_view_rotation
from pointup.viewing.colors import Legend, apply_colormap
from pointup.viewing.raster import rasterize_points, rasterize_triangles
from pointup.viewing.scene import Layer, Scene

type Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

SUPERSAMPLING_FACTOR = 2
MAX_PANELS_PER_ROW = 4
TEXT_COLOR = (50, 50, 60)


def render_image(scene: Scene, panel_width: int, threads: int) -> Image.Image:
    """Render each layer of `scene` into a panel of `panel_width` pixels, in a grid."""
    line_height = max(panel_width // 20, 20)
    font = ImageFont.load_default(0.48 * line_height)
    panel_height = round(panel_width * scene.aspect_ratio)
    cell_height = panel_height + line_height
    row_count = -(-len(scene.layers) // MAX_PANELS_PER_ROW)
    column_count = -(-len(scene.layers) // row_count)
    width, legend = column_count * panel_width, scene.legends[scene.color_mode]
    legend_rows = _layout_legend(legend, font, line_height, width) if legend else []
    image = Image.new("RGB", (width, row_count * cell_height + len(legend_rows) * line_height), "white")

    draw = ImageDraw.Draw(image)
    gutter = panel_width // 100  # narrower than the padding, so it crops only what overflows the frame
    with ThreadPoolExecutor(threads) as pool:
        panels = pool.map(lambda layer: _render_panel(scene, layer, panel_width, panel_height), scene.layers)
        for index, (layer, panel) in enumerate(zip(scene.layers, panels, strict=True)):
            left, top = index % column_count * panel_width, index // column_count * cell_height
            image.paste(
                panel.crop((gutter, 0, panel_width - gutter, panel_height)),
                (left + gutter, top + line_height),
            )
            title = _truncate_title(layer, font, 0.96 * panel_width)
            draw.text((left + panel_width / 2, top + line_height / 2), title, TEXT_COLOR, font, anchor="mm")
    for index, items in enumerate(legend_rows):
        left = (width - sum(item.width for item in items)) // 2
        for item in items:
            image.paste(item, (left, row_count * cell_height + index * line_height))
            left += item.width
    return image


def _render_panel(scene: Scene, layer: Layer, width: int, height: int) -> Image.Image:
    shape = height * SUPERSAMPLING_FACTOR, width * SUPERSAMPLING_FACTOR
    projection = shape[1] * compute_view_rotation(scene.azimuth, scene.elevation).T
    view_points, colors = layer.points @ projection.astype(np.float32), layer.colors[scene.color_mode]
    if layer.faces is None:
        pixels = rasterize_points(view_points, colors, shape, scene.point_diameter * shape[1])
    else:
        pixels = rasterize_triangles(view_points, layer.faces, colors, shape)
    return Image.fromarray(pixels).reduce(SUPERSAMPLING_FACTOR)


def _truncate_title(layer: Layer, font: Font, max_width: float) -> str:
    """Fit the title in `max_width` pixels by dropping the start of the name, as paths differ at the end."""
    name = " ".join(layer.name.split())
    titles = (f"{'...' * (start > 0)}{name[start:]}: {layer.caption}" for start in range(len(name)))
    return next((title for title in titles if font.getlength(title) <= max_width), layer.caption)


def _layout_legend(legend: Legend, font: Font, line_height: int, max_width: int) -> list[list[Image.Image]]:
    """Render the items of `legend`, and wrap them into rows of at most `max_width` pixels."""
    size = line_height // 2

    def render_item(text: str, swatch: Image.Image | None = None) -> Image.Image:
        text_left = size // 2 + (swatch.width + size // 2 if swatch else 0)
        item = Image.new("RGB", (text_left + round(font.getlength(text)) + size // 4, line_height), "white")
        if swatch:
            item.paste(swatch, (size // 2, size // 2))
        ImageDraw.Draw(item).text((text_left, line_height // 2), text, TEXT_COLOR, font, anchor="lm")
        return item

    if legend.is_continuous:
        gradient = np.tile(apply_colormap(np.linspace(0, 1, 8 * size), legend.colors), (size, 1, 1))
        lower_label, upper_label = legend.labels
        items = [
            render_item(f"{legend.title}  {lower_label}"),
            render_item(upper_label, Image.fromarray(gradient)),
        ]
    else:
        swatches = (Image.new("RGB", (size, size), color) for color in legend.colors)
        items = list(map(render_item, legend.labels, swatches))
    rows: list[list[Image.Image]] = []
    for item in items:
        if not rows or sum(other.width for other in rows[-1]) + item.width > max_width:
            rows.append([])
        rows[-1].append(item)
    return rows
