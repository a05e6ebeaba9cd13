"""Simulated steps as one SVG picture, on a common time axis."""

from collections.abc import Iterator, Mapping
from html import escape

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


def draw(steps: Mapping[str, tuple[Schedule, Timeline]]) -> str:
    """`steps` are given by their headings. The text is written directly, which is several times faster."""
    scale = (_WIDTH - _LEFT - _RIGHT) / max(timeline.duration for _, timeline in steps.values())
    elements = ['<rect width="100%" height="100%" fill="white" />', *_legend()]
    top = 2 * _ROW
    for heading, (schedule, timeline) in steps.items():
        elements.append(_text(heading, 8, top + _HEADING - 10, ' font-weight="bold"'))
        elements += _step(schedule, timeline, top + _HEADING, scale)
        top += _HEADING + _ROW * len(timeline.passes)
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" font-family="sans-serif" font-size="12" '
        f'width="{_WIDTH}" height="{top}" viewBox="0 0 {_WIDTH} {top}">{"".join(elements)}</svg>\n'
    )


def _legend() -> Iterator[str]:
    left = 8.0
    for name, *colors in *_PASSES.values(), *_SENDS.values():
        for color in colors:
            yield _rectangle(left, 8, 14, 14, color)
            left += 14
        yield _text(name, left + 4, 19)
        left += 24 + 6.5 * len(name)
    yield _text("Numbers are micro-batches. The darker shade is a rank's second stage.", 8, 40)


def _step(schedule: Schedule, timeline: Timeline, top: int, scale: float) -> Iterator[str]:
    def box(span: Span, y: int, height: int, color: str) -> str:
        width = (span.end - span.start) * scale
        return _rectangle(_LEFT + span.start * scale, y, width - min(0.6, width / 4), height, color)

    numbers = []
    for rank, passes in enumerate(timeline.passes):
        y, first_stage = top + rank * _ROW, list(schedule.rank_of_stage).index(rank)
        yield _text(f"rank {rank}", 8, y + 12)
        for compute, span in passes.items():
            yield box(span, y, _BOX, _PASSES[compute.kind][1 if compute.stage == first_stage else 2])
            number = str(compute.micro_batch)
            if (span.end - span.start) * scale >= _DIGIT * len(number):
                numbers.append(_text(number, _LEFT + (span.start + span.end) / 2 * scale, y + 11.5))
    for message, span in timeline.transfers.items():
        if span.end > span.start:
            y = top + schedule.rank_of_stage[message.from_stage] * _ROW + _BOX + 1
            yield box(span, y + _STRIP * message.is_gradient, _STRIP - 1, _SENDS[message.is_gradient][1])
    yield f'<g font-size="9" text-anchor="middle">{"".join(numbers)}</g>'


def _rectangle(x: float, y: int, width: float, height: int, color: str) -> str:
    return (
        f'<rect x="{round(x, 2):g}" y="{y}" width="{round(width, 2):g}" height="{height}" fill="{color}" />'
    )


def _text(text: str, x: float, y: float, attributes: str = "") -> str:
    return f'<text x="{round(x, 2):g}" y="{y:g}"{attributes}>{escape(text, quote=False)}</text>'
