"""What to do about the things that Paddle 2.6 had and Paddle 3 has not. `api_changes` says which they are."""

import os

from legacy_migration import api_changes

EXECUTOR_FLAG = "FLAGS_new_executor_micro_batching"

_WITH_THE_OLD_SHARDING = (
    "Delete it. Sharding now behaves as with its default, so sums may round in another way"
)
# Already 2.6 had none of these, but its jobs still set them.
_OLDER_FLAGS = (
    *("FLAGS_USE_STANDALONE_EXECUTOR", "FLAGS_use_new_executor"),
    *("FLAGS_control_flow_use_new_executor", "FLAGS_enable_new_ir_in_executor"),
)
# None if deleting the flag loses nothing.
_FLAG_REMEDIES: dict[str, str | None] = {
    **dict.fromkeys(_OLDER_FLAGS),
    **dict.fromkeys(("FLAGS_fleet_executor_with_standalone", "FLAGS_enable_unused_var_check")),
    **dict.fromkeys(("FLAGS_pe_profile_fname", "FLAGS_pir_subgraph_saving_dir")),
    "FLAGS_cpu_deterministic": "Delete it, and check that your runs still repeat",
    "FLAGS_prim_enabled": "Delete it. If you need primitive operators, call core._set_prim_all_enabled",
    "FLAGS_tracer_mkldnn_ops_off": "Rename it to FLAGS_tracer_onednn_ops_off",
    "FLAGS_tracer_mkldnn_ops_on": "Rename it to FLAGS_tracer_onednn_ops_on",
    "FLAGS_dynamic_static_unified_comm": (
        "Delete it: Paddle's Python now always sets up the new communication library"
    ),
    "FLAGS_shard_use_reduce": _WITH_THE_OLD_SHARDING,
    "FLAGS_shard_norm_align_dp": _WITH_THE_OLD_SHARDING,
}
FLAGS = {*api_changes.table("flags")["removed"], *_OLDER_FLAGS}
OTHER_FLAGS = {
    name: _FLAG_REMEDIES.get(name, "Delete it, unless your build of Paddle has the parameter server")
    for name in sorted(FLAGS - {EXECUTOR_FLAG})
}
PIR_FLAGS = {"FLAGS_enable_pir_api", "FLAGS_enable_pir_in_executor"}  # still there, and now on

# The runtime has stand-ins for these.
FLEET_EXECUTOR_MODULE = "paddle.distributed.fleet.fleet_executor_utils"
FLEET_EXECUTOR_HELPERS = ("TaskNode", "CoordSys", "FleetExecutorUtils", "run1f1b", "origin")
FLEET_EXECUTOR_CORE = (
    *("FleetExecutor", "TaskNode", "DependType", "DistModel", "DistModelConfig"),
    *("DistModelDataBuf", "DistModelDataType", "DistModelTensor"),
)
USE_NEW_EXECUTOR = "paddle.distributed.auto_parallel.static.utils.use_new_executor"
# Already 2.6 had neither.
FROM_GENERATOR = "paddle.io.DataLoader.from_generator"
FLUID = "paddle.fluid"

# The removed names that have a rule of their own, wherever Paddle offered them.
FLEET_EXECUTOR_PASS = "auto_parallel_pipeline"
FLEET_EXECUTOR = {
    *(*FLEET_EXECUTOR_CORE, FLEET_EXECUTOR_PASS, "fleet_executor_utils", "fleet_executor_desc_pb2"),
    *("_fleet_executor", "_fleet_executor_with_standalone", "_run_using_fleet_executor"),
    *("_prepare_fleet_executor", "_prepare_fleet_executor_carrier"),
}
DISTRIBUTED_INFERENCE = {"DistConfig", "dist_config", "set_dist_config"}
EXECUTION_STRATEGY = {
    *("ExecutionStrategy", "execution_strategy", "ParallelExecutor", "enable_sequential_execution"),
    *("fix_op_run_order", "gradient_scale_strategy", "GradientScaleStrategy", "is_distribution"),
    "remove_unnecessary_lock",
}

_CORE, _PROGRAM = "paddle.base.core", "paddle.static.Program()"
_DTYPES = {"FP16": "float16", "FP32": "float32", "FP64": "float64", "BF16": "bfloat16"}
# The successors that have another name or place, by the removed name. A test runs each.
SUCCESSORS = {
    "LoDTensor": f"{_CORE}.DenseTensor",
    "LoDTensorArray": f"{_CORE}.DenseTensorArray",
    "LoDTensorBlockingQueue": f"{_CORE}.DenseTensorBlockingQueue",
    "init_lod_tensor_blocking_queue": f"{_CORE}.init_dense_tensor_blocking_queue",
    "load_lod_tensor": f"{_CORE}.load_dense_tensor",
    "load_lod_tensor_from_memory": f"{_CORE}.load_dense_tensor_from_memory",
    "save_lod_tensor": f"{_CORE}.save_dense_tensor",
    "save_lod_tensor_to_memory": f"{_CORE}.save_dense_tensor_to_memory",
    "get_spmd_rule": f"{_CORE}.get_phi_spmd_rule",
    "to_variable": "paddle.to_tensor",
    "_to_static_mode_guard_": "paddle.base.dygraph.base.to_static_mode_guard",
    "OpResult": "paddle.pir.Value",
    "utils_helper": "paddle.jit.api.set_dynamic_shape",
    "checkpoint": "paddle.distributed.flex_checkpoint.dcp",
    "pipeline_pass_base": "paddle.distributed.passes.pipeline_scheduler_pass.pipeline_pass_base",
    "swith_rng_state_tracker": "paddle.distributed.fleet.recompute.recompute.switch_rng_state_tracker",
    "all_parameters": f"{_PROGRAM}.global_block().all_parameters",
    "current_block": f"{_PROGRAM}.global_block",
    "c_broadcast": "paddle.distributed.broadcast",
    "c_allgather": "paddle.distributed.all_gather",
    **dict.fromkeys(("c_allreduce_sum_", "c_allreduce_max_"), "paddle.distributed.all_reduce"),
    **{old: f"paddle.{new}" for old, new in _DTYPES.items()},
}

_ONLY_SPEED = "It changes only speed or memory: leave it at its default"
_LESS_RECOMPUTE = "It changes only speed or memory: take auto.recompute off those layers"
HARMLESS = (
    _ONLY_SPEED,
    _LESS_RECOMPUTE,
)  # the Engine ignores the fields with these remedies, and refuses others
_BY_HAND = "Leave it at its default, and choose the settings by hand"

# The fields of auto.Strategy's sections that have no equivalent. The others keep their name and meaning.
STRATEGY_FIELDS = {
    "": {
        "auto_mode": 'Use "semi", and place the tensors with shard_tensor',
        "reinit": "Leave it False, and build the model anew for new weights",
    },
    "amp": {
        "custom_black_varnames": "Variables have no names any more: use custom_black_list",
        "use_fp16_guard": "Wrap the other parts in paddle.amp.auto_cast(enable=False)",
        "use_bf16_guard": "Wrap the other parts in paddle.amp.auto_cast(enable=False)",
    },
    "recompute": {
        "checkpoints": "Variables have no names any more: wrap the layers in auto.recompute",
        "no_recompute_segments": _LESS_RECOMPUTE,
        "sr": _LESS_RECOMPUTE,
        "enable_tuning": _BY_HAND,
    },
    "sharding": {
        **dict.fromkeys(("enable_overlap", "param_comm_stream_num", "grad_comm_stream_num"), _ONLY_SPEED),
        **dict.fromkeys(("param_bucket_size_numel", "grad_bucket_size_numel"), _ONLY_SPEED),
        **dict.fromkeys(("enable_hierarchical_comm", "partition_algor"), _ONLY_SPEED),
        **dict.fromkeys(("enable_tuning", "tuning_range"), _BY_HAND),
    },
    "pipeline": {"generation_batch_size": "Generate with a loop of your own around predict"},
    "qat": {"enable": "Quantize the model first, with paddle.quantization.QAT"},
    "tuning": {"enable": _BY_HAND},
    "fused_passes": {"enable": _ONLY_SPEED},
    "fused_linear_promotion": {"enable": _ONLY_SPEED},
    "dp_optimization": {"enable": _ONLY_SPEED},
    "mp_optimization": {"allreduce_matmul_grad_overlapping": _ONLY_SPEED},
}


def means_new_executor(flag: str | None) -> bool:
    """As 2.6 read the flag: even "TRUE" meant the fleet executor."""
    return flag in (None, "1", "True", "true")


def use_new_executor() -> bool:
    """What 2.6's function of this name would answer in this environment."""
    return means_new_executor(os.environ.get(EXECUTOR_FLAG))
