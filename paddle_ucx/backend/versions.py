"""What Paddle says of its own build."""

import paddle


def paddle_version() -> str:
    return str(paddle.__version__)
