"""What Paddle 2.6 had and Paddle 3 has not."""

from collections.abc import Mapping

EXECUTOR_FLAG = "FLAGS_new_executor_micro_batching"

FLAGS = frozenset(
    f"FLAGS_{name}"
    for name in ["new_executor_micro_batching", "fleet_executor_with_standalone", "USE_STANDALONE_EXECUTOR", "cpu_deterministic", "enable_unused_var_check", "graph_edges_debug_node_id", "graph_edges_debug_node_num", "graph_edges_split_debug", "graph_edges_split_mode", "graph_edges_split_only_by_src_id", "pe_profile_fname", "pir_subgraph_saving_dir", "prim_enabled", "rocksdb_path", "rpc_send_thread_num", "tracer_mkldnn_ops_off", "tracer_mkldnn_ops_on"]
)

FLEET_EXECUTOR_MODULE = "paddle.distributed.fleet.fleet_executor_utils"
FLEET_EXECUTOR_HELPERS = ("TaskNode", "CoordSys", "FleetExecutorUtils", "run1f1b", "origin")
FLEET_EXECUTOR_CORE = (
    *("FleetExecutor", "TaskNode", "DependType", "DistModel", "DistModelConfig"),
    *("DistModelDataBuf", "DistModelDataType", "DistModelTensor"),
)


def chose_new_executor(environment: Mapping[str, str]) -> bool:
    """As 2.6 read the flag: even "TRUE" meant the fleet executor."""
    return environment.get(EXECUTOR_FLAG) in (None, "1", "True", "true")
