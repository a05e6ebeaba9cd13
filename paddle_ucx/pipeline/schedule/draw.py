"""Simulated steps as one SVG picture, on a common time axis."""

from collections.abc import Mapping
from xml.etree import ElementTree

from paddle_ucx.pipeline.schedule.actions import Schedule
from paddle_ucx.pipeline.schedule.simulate import Span, Timeline

_WIDTH, _LEFT, _RIGHT = 1400, 56, 12
_BOX, _STRIP, _ROW, _HEADING = 16, 3, 26, 30
_DIGIT = 5.6
# Each has its name in the legend, and its colors in a rank's first stage and in its second.
_PASSES = {
    "F": ("forward", "#a6cee3", "#5b9bd1"),
    "dX": ("input gradient (dX)", "#fdd0a2", "#f59a45"),
    "dW": ("weight gradients (dW)", "#c7e9c0", "#74c476"),
    "B": ("full backward", "#dadaeb", "#a9a2d3"),
}
_SENDS = {False: ("sending an activation", "#2166ac"), True: ("sending a gradient", "#d6402d")}

Element = ElementTree.Element


def draw(steps: Mapping[str, tuple[Schedule, Timeline]]) -> str:
    """`steps` are given by their headings."""
    scale = (_WIDTH - _LEFT - _RIGHT) / max(timeline.duration for _, timeline in steps.values())
    picture = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12"}
    )
    _add(picture, "rect", width="100%", height="100%", fill="white")
    _legend(picture)
    top = 2 * _ROW
    for heading, (schedule, timeline) in steps.items():
        _add(picture, "text", heading, x=8, y=top + _HEADING - 10, font_weight="bold")
        _step(picture, schedule, timeline, top + _HEADING, scale)
        top += _HEADING + _ROW * len(timeline.passes)
    picture.attrib |= {"width": str(_WIDTH), "height": str(top), "viewBox": f"0 0 {_WIDTH} {top}"}
    return ElementTree.tostring(picture, encoding="unicode") + "\n"


def _legend(picture: Element) -> None:
    left = 8.0
    for name, *colors in *_PASSES.values(), *_SENDS.values():
        for color in colors:
            _add(picture, "rect", x=left, y=8, width=14, height=14, fill=color)
            left += 14
        _add(picture, "text", name, x=left + 4, y=19)
        left += 24 + 6.5 * len(name)
    _add(picture, "text", "Numbers are micro-batches. The darker shade is a rank's second stage.", x=8, y=40)


def _step(picture: Element, schedule: Schedule, timeline: Timeline, top: float, scale: float) -> None:
    def box(span: Span, y: float, height: int, color: str) -> None:
        width = (span.end - span.start) * scale
        gap = min(0.6, width / 4)
        _add(picture, "rect", x=_LEFT + span.start * scale, y=y, width=width - gap, height=height, fill=color)

    numbers = Element("g", {"font-size": "9", "text-anchor": "middle"})
    for rank, passes in enumerate(timeline.passes):
        y, first_stage = top + rank * _ROW, list(schedule.rank_of_stage).index(rank)
        _add(picture, "text", f"rank {rank}", x=8, y=y + 12)
        for compute, span in passes.items():
            box(span, y, _BOX, _PASSES[compute.kind][1 if compute.stage == first_stage else 2])
            number = str(compute.micro_batch)
            if (span.end - span.start) * scale >= _DIGIT * len(number):
                _add(numbers, "text", number, x=_LEFT + (span.start + span.end) / 2 * scale, y=y + 11.5)
    for message, span in timeline.transfers.items():
        if span.end > span.start:
            y = top + schedule.channel_of(message).sender * _ROW + _BOX + 1 + _STRIP * message.is_gradient
            box(span, y, _STRIP - 1, _SENDS[message.is_gradient][1])
    picture.append(numbers)


def _add(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> None:
    written = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{round(value, 2):g}"
        for name, value in attributes.items()
    }
    ElementTree.SubElement(parent, tag, written).text = text
