"""What Paddle 2.6 had and Paddle 3 has not. A test compares these tables with the installed Paddle."""

import os

EXECUTOR_FLAG = "FLAGS_new_executor_micro_batching"

_WITH_THE_GRAPH_ENGINE = "It went with the parameter server's graph engine: delete it"
_WITH_THE_OLD_SHARDING = (
    "Delete it. Sharding now behaves as with its default, so sums may round in another way"
)

# Each with what a person must do, or None if deleting it loses nothing.
OTHER_FLAGS: dict[str, str | None] = {
    "FLAGS_fleet_executor_with_standalone": None,
    "FLAGS_USE_STANDALONE_EXECUTOR": None,
    "FLAGS_use_new_executor": None,
    "FLAGS_control_flow_use_new_executor": None,
    "FLAGS_enable_new_ir_in_executor": None,
    "FLAGS_enable_unused_var_check": None,
    "FLAGS_pe_profile_fname": None,
    "FLAGS_pir_subgraph_saving_dir": None,
    "FLAGS_cpu_deterministic": "Delete it, and check that your runs still repeat",
    "FLAGS_prim_enabled": "Delete it. If you need primitive operators, call core._set_prim_all_enabled",
    "FLAGS_tracer_mkldnn_ops_off": "Rename it to FLAGS_tracer_onednn_ops_off",
    "FLAGS_tracer_mkldnn_ops_on": "Rename it to FLAGS_tracer_onednn_ops_on",
    "FLAGS_dynamic_static_unified_comm": (
        "Delete it: Paddle's Python now always sets up the new communication library"
    ),
    "FLAGS_shard_use_reduce": _WITH_THE_OLD_SHARDING,
    "FLAGS_shard_norm_align_dp": _WITH_THE_OLD_SHARDING,
    "FLAGS_graph_edges_debug_node_id": _WITH_THE_GRAPH_ENGINE,
    "FLAGS_graph_edges_debug_node_num": _WITH_THE_GRAPH_ENGINE,
    "FLAGS_graph_edges_split_debug": _WITH_THE_GRAPH_ENGINE,
    "FLAGS_graph_edges_split_mode": _WITH_THE_GRAPH_ENGINE,
    "FLAGS_graph_edges_split_only_by_src_id": _WITH_THE_GRAPH_ENGINE,
    "FLAGS_rocksdb_path": "Delete it, unless your build of Paddle has the parameter server",
    "FLAGS_rpc_send_thread_num": "Delete it, unless your build of Paddle has the parameter server",
}
FLAGS = {EXECUTOR_FLAG, *OTHER_FLAGS}
PIR_FLAGS = {"FLAGS_enable_pir_api", "FLAGS_enable_pir_in_executor"}  # still there, and now on

FLEET_EXECUTOR_MODULE = "paddle.distributed.fleet.fleet_executor_utils"
FLEET_EXECUTOR_HELPERS = ("TaskNode", "CoordSys", "FleetExecutorUtils", "run1f1b", "origin")
FLEET_EXECUTOR_CORE = (
    *("FleetExecutor", "TaskNode", "DependType", "DistModel", "DistModelConfig"),
    *("DistModelDataBuf", "DistModelDataType", "DistModelTensor"),
)
FLEET_EXECUTOR_PASS = "auto_parallel_pipeline"

# In these paths "()" stands for an instance.
FLEET_EXECUTOR = (
    FLEET_EXECUTOR_MODULE,
    "paddle.distributed.fleet.proto.fleet_executor_desc_pb2",
    f"paddle.distributed.passes.{FLEET_EXECUTOR_PASS}",
    "paddle.base.executor._prepare_fleet_executor",
    "paddle.static.Executor()._fleet_executor",
    "paddle.static.Executor()._fleet_executor_with_standalone",
    "paddle.static.Executor()._prepare_fleet_executor_carrier",
    "paddle.static.Executor()._run_using_fleet_executor",
    *(f"paddle.base.core.{name}" for name in FLEET_EXECUTOR_CORE),
)
# They ran one predictor over several ranks.
DISTRIBUTED_INFERENCE = (
    "paddle.base.core.DistConfig",
    "paddle.inference.Config().dist_config",
    "paddle.inference.Config().set_dist_config",
)
EXECUTION_STRATEGY = (
    "paddle.static.ExecutionStrategy",
    "paddle.base.ExecutionStrategy",
    "paddle.base.compiler.ExecutionStrategy",
    "paddle.base.core.ParallelExecutor",
    "paddle.distributed.fleet.DistributedStrategy().execution_strategy",
    "paddle.static.BuildStrategy().enable_sequential_execution",
    "paddle.static.BuildStrategy().fix_op_run_order",
    "paddle.static.BuildStrategy().gradient_scale_strategy",
    "paddle.static.BuildStrategy().is_distribution",
    "paddle.static.BuildStrategy().remove_unnecessary_lock",
    "paddle.static.BuildStrategy.GradientScaleStrategy",
)
USE_NEW_EXECUTOR = "paddle.distributed.auto_parallel.static.utils.use_new_executor"
FROM_GENERATOR = "paddle.io.DataLoader.from_generator"
FLUID = "paddle.fluid"

# Each with its successor, if it has one.
OTHER_NAMES: dict[str, str | None] = {
    "paddle.base.LoDTensor": "paddle.base.core.DenseTensor",
    "paddle.base.LoDTensorArray": "paddle.base.core.DenseTensorArray",
    "paddle.base.core.LoDTensorArray": "paddle.base.core.DenseTensorArray",
    "paddle.base.core.load_lod_tensor": "paddle.base.core.load_dense_tensor",
    "paddle.base.core.load_lod_tensor_from_memory": "paddle.base.core.load_dense_tensor_from_memory",
    "paddle.base.core.save_lod_tensor": "paddle.base.core.save_dense_tensor",
    "paddle.base.core.save_lod_tensor_to_memory": "paddle.base.core.save_dense_tensor_to_memory",
    "paddle.base.core.get_spmd_rule": "paddle.base.core.get_phi_spmd_rule",
    "paddle.base.core.LoDTensorBlockingQueue": "paddle.base.core.DenseTensorBlockingQueue",
    "paddle.base.core.init_lod_tensor_blocking_queue": "paddle.base.core.init_dense_tensor_blocking_queue",
    "paddle.base.dygraph.to_variable": "paddle.to_tensor",
    "paddle.base.dygraph.base.to_variable": "paddle.to_tensor",
    "paddle.framework.to_variable": "paddle.to_tensor",
    "paddle.jit.api.not_to_static": "paddle.jit.not_to_static",
    "paddle.jit.dy2static.utils_helper": "paddle.jit.api.set_dynamic_shape",
    "paddle.distributed.checkpoint": "paddle.distributed.flex_checkpoint.dcp",
    "paddle.base.core.LodRankTable": None,
    "paddle.base.core.ProgramDescTracer": None,
    "paddle.base.core.SPMDRuleBase": None,
    "paddle.distributed.auto_parallel.static.topology": None,
    "paddle.distributed.passes.pipeline_pass_base": (
        "paddle.distributed.passes.pipeline_scheduler_pass.pipeline_pass_base"
    ),
    "paddle.distributed.fleet.layers.mpu.determinate_seed": None,
    "paddle.distributed.fleet.layers.mpu.random.determinate_seed": None,
    "paddle.distributed.fleet.recompute.recompute.swith_rng_state_tracker": (
        "paddle.distributed.fleet.recompute.recompute.switch_rng_state_tracker"
    ),
}

_META_PARALLEL = "paddle.distributed.fleet.meta_parallel"
# Each class or method with a keyword's old name and its new one.
KEYWORDS = {
    f"{_META_PARALLEL}.LayerDesc": ("layer_func", "layer_func_or_spec"),
    "paddle.distributed.ProcessMesh.get_dim_size": ("dim_name", "dim"),
    f"{_META_PARALLEL}.sharding.group_sharded_optimizer_stage2.GroupShardedOptimizerStage2": (
        "pertrain_sync_models",
        "pretrain_sync_models",
    ),
    f"{_META_PARALLEL}.sharding.group_sharded_stage3.GroupShardedStage3": (
        "pertrain_sync_models",
        "pretrain_sync_models",
    ),
}

_ONLY_SPEED = "It changes only speed or memory: leave it at its default"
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
        "no_recompute_segments": "Take auto.recompute off those layers",
        "sr": "Take auto.recompute off those layers",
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
