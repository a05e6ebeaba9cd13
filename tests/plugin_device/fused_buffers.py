"""Lets fleet's sharding keep tensors as views of one buffer on the emulated MLU.

An in-place operator that falls back to the CPU leaves its result in new memory, outside the buffer.
"""

import paddle


def keep_in_place(owner, name, target_of):
    operator = getattr(owner, name)

    def in_place(*arguments, **options):
        target, original = target_of(*arguments), paddle.Tensor()
        target._share_buffer_to(original)
        result = operator(*arguments, **options)
        original.copy_(target, True)
        original._share_buffer_to(target)
        return result

    setattr(owner, name, in_place)


def support():
    keep_in_place(paddle.optimizer.AdamW, "_append_optimize_op", lambda optimizer, block, pair: pair[0])
    for name in "zero_", "scale_":
        keep_in_place(paddle.Tensor, name, lambda tensor, *rest: tensor)
