"""What Paddle 2.6 had and Paddle 3 has not."""

from collections.abc import Mapping

EXECUTOR_FLAG = "FLAGS_new_executor_micro_batching"

FLAGS = {
    EXECUTOR_FLAG,
    "FLAGS_fleet_executor_with_standalone",
    "FLAGS_USE_STANDALONE_EXECUTOR",
    "FLAGS_cpu_deterministic",
    "FLAGS_enable_unused_var_check",
    "FLAGS_graph_edges_debug_node_id",
    "FLAGS_graph_edges_debug_node_num",
    "FLAGS_graph_edges_split_debug",
    "FLAGS_graph_edges_split_mode",
    "FLAGS_graph_edges_split_only_by_src_id",
    "FLAGS_pe_profile_fname",
    "FLAGS_pir_subgraph_saving_dir",
    "FLAGS_prim_enabled",
    "FLAGS_rocksdb_path",
    "FLAGS_rpc_send_thread_num",
    "FLAGS_tracer_mkldnn_ops_off",
    "FLAGS_tracer_mkldnn_ops_on",
}

FLEET_EXECUTOR_MODULE = "paddle.distributed.fleet.fleet_executor_utils"
FLEET_EXECUTOR_HELPERS = ("TaskNode", "CoordSys", "FleetExecutorUtils", "run1f1b", "origin")
FLEET_EXECUTOR_CORE = (
    *("FleetExecutor", "TaskNode", "DependType", "DistModel", "DistModelConfig"),
    *("DistModelDataBuf", "DistModelDataType", "DistModelTensor"),
)


def chose_new_executor(environment: Mapping[str, str]) -> bool:
    """As 2.6 read the flag: even "TRUE" meant the fleet executor."""
    return environment.get(EXECUTOR_FLAG) in (None, "1", "True", "true")
