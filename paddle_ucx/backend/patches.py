"""Every patch of Paddle's modules, classes and objects. `tests/backend/test_patches.py` holds it to the code.

Two changes set no attribute themselves. `network` sets TCP options on the sockets of Paddle's store, and
`fleet_pipeline` has `fleet.distributed_scaler` replace a plain GradScaler's `_unscale`. The patches of the
trainers are in `integrations.hook_points`.
"""

from typing import Literal, NamedTuple

Duration = Literal[
    "from import",
    "from first use",
    "from legacy_migration's install",
    "until a first forward pass",
    "in a save",
    "in a load",
    "in fast_loading",
    "in a trainer's train",
    "in a DualPipeV step",
    "while a pipeline is built",
    "while an Engine builds a program",
    "in an Engine's run",
]


class Patch(NamedTuple):
    """Attributes of one target that a module of ours replaces or wraps."""

    module: str
    target: str
    attributes: str  # separated by spaces
    duration: Duration
    reason: str


def _in(module: str, *rows: tuple[str, str, Duration, str]) -> list[Patch]:
    return [Patch(module, *row) for row in rows]


_BUILD: Duration = "while an Engine builds a program"
_INSTALL: Duration = "from legacy_migration's install"
_STEP: Duration = "in a DualPipeV step"

# fmt: off
PATCHES = [
    # Random state
    *_in("paddle_ucx.backend.random_kernels",
        ("paddle._C_ops", "gaussian multinomial", "from import",
         "On an MLU they draw from a generator that cannot be saved."),
        ("paddle._C_ops",
         "class_center_sample graph_sample_neighbors weighted_sample_neighbors graph_khop_sampler rnn",
         "from import", "Their generators cannot be saved, so a save must say that they were used.")),
    *_in("paddle_ucx.backend.generators",
        ("fleet's RNG tracker", "rng_state", "from first use",
         "After restoring a file without the tracker, a draw from its streams must be refused.")),

    # Saving and loading
    *_in("paddle_ucx.backend.optimizer_allocation",
        ("an optimizer", "_add_accumulator _create_master_weight", "in a load",
         "Paddle would fill gigabytes of state on one thread, only for the load to overwrite it."),
        ("unique_name.generator", "ids", "in a load",
         "A failed load gives back the names that it used, since the trainers expect them to end in _0.")),
    *_in("paddle_ucx.backend.optimizers",
        ("an optimizer and its wrappers", "_parameter_list _param_groups _rank2params", "in a save",
         "The trainers' writers and loaders fail at groups, and at a parameter that the model lacks.")),
    *_in("paddle_ucx.backend.rates",
        ("Optimizer and AdamW", "__init__ _create_optimization_pass", "from import",
         "They note the script's learning rates, which a resume must tell from those that the run has set."),
        ("LRScheduler", "__new__", "from import", "The same for a scheduler that no optimizer holds.")),
    *_in("paddle_ucx.backend.gradients",
        ("core.eager, and an optimizer", "run_backward _ucx_backward_passes", "from import",
         "Backward passes are counted, so that a save writes only gradients that no step has used."),
        ("a GroupShardedStage2", "training", "in a load", "Only then does it keep the buffers it makes.")),
    *_in("paddle_ucx.backend.flat_shards",
        ("GroupShardedStage3, and its parameters", "_param_storage _ucx_flat_range", "from import",
         "Only the wrapper knows which flat range of a parameter a rank holds.")),
    *_in("paddle_ucx.backend.experts",
        ("a list of experts", "_ucx_expert_rank", "in a save",
         "Also in a load. `slices=` has said which of all ranks' experts it holds.")),
    *_in("paddle_ucx.backend.tensors",
        ("paddle.Tensor", "set_value", "in a trainer's train",
         "It changes a frozen weight without counting a version."),
        ("paddle.Tensor's in-place methods, and paddle._C_ops", "__setitem__ assign_out_", "in a load",
         "A callback that is asked whether it would stop again must not change a weight."),
        ("a parameter made under LazyGuard", "_init_func", "from first use",
         "A later initialize() would overwrite the loaded values.")),
    *_in("paddle_ucx.backend.flex",
        ("paddle.distributed", "load_state_dict", "in a load",
         "Our reader takes its place, and checks a folder that is left to it."),
        ("fleet, and an optimizer", "_hcg _inner_opt", "in a load",
         "PaddleFormers asks for both, and on one device neither exists."),
        ("GroupShardedStage3",
         "init_slice_param init_optimizer_for_slice_param align_param_to_buffer_and_clear_slice_param",
         "in a load", "They would give every rank memory for the whole model.")),
    *_in("paddle_ucx.backend.adapters",
        ("a PEFT model", "get_trainable_state_dict", "in a save",
         "Frozen weights that have changed are saved, and loaded, as part of the adapter.")),
    *_in("paddle_ucx.state.standalone",
        ("a PEFT model's <kind>_config", "_config", "in a save",
         "A standalone adapter is written with another configuration.")),
    *_in("paddle_ucx.checkpoint.self_init",
        ("a layer that initializes itself", "forward", "until a first forward pass",
         "That pass would overwrite the loaded values.")),
    *_in("paddle_ucx.checkpoint.failed_loads",
        ("a model and its optimizer", "save_pretrained step minimize", "from first use",
         "After a failed load, their partly written tensors must not be used.")),

    # Data loading
    *_in("paddle_ucx.backend.worker_pool",
        ("the iterator of our own workers", "_workers_idx_cycle", "from first use",
         "Each worker reads a stream of its own, so a task must go to the one that it names."),
        ("a worker's WorkerInfo", "dataset", "from first use", "It must be the user's, not our tasks.")),
    *_in("paddle_ucx.backend.random_routing",
        ("random, numpy.random and paddle.seed, wherever they are imported", "seed", "from first use",
         "On the thread that loads data they draw from the data's generators."),
        ("paddle._C_ops", "bernoulli gaussian multinomial randint randperm uniform", "from first use",
         "On that thread, these and the other random kernels wait until the training step is over.")),

    # DualPipeV
    *_in("paddle_ucx.backend.groups",
        ("paddle.distributed.collective", "_new_process_group_impl", "from first use",
         "All gloo groups use the same keys, so each needs a prefix in the store.")),
    *_in("paddle_ucx.backend.v_layers",
        ("PipelineLayer", "get_stage_from_index _build_layer_impl _synchronize_shared_weights",
         "from first use", "SharedLayerDesc does not work with use_dualpipev."),
        ("a tied weight", "is_firstly_shared", "from first use",
         "Paddle looks the weight up by the wrong name, and the global norm would count it twice."),
        ("PipelineLayer", "save_state_dict set_state_dir", "from first use",
         "They handle several chunks on a rank only in an interleaved model."),
        ("a PipelineLayer", "_num_virtual_pipeline_stages", "in a save",
         "Those two methods must take the model for an interleaved one, also in a load."),
        ("a PipelineLayer", "_layers_desc", "while a pipeline is built",
         "Shared layers are built through descriptions of ours."),
        ("ParallelEnv", "_device_id", "from first use",
         "PipelineLayer reads it, and on the CPU nothing sets it.")),
    *_in("paddle_ucx.backend.v_construction",
        ("PipelineLayer", "__init__", "while a pipeline is built",
         "Inside use_dualpipev it gets that option, and a cut for it."),
        ("a PipelineLayer", "_ucx_runs_on_dualpipev", "from first use", "It was built there."),
        ("fleet", "distributed_model", "from first use", "It would run such a model as 1F1B.")),
    *_in("paddle_ucx.backend.library_inputs",
        ("a library's preference loss", "use_infohub", "while a pipeline is built",
         "It would report the sample's figures to a trainer that does not exist yet.")),
    *_in("paddle_ucx.pipeline.pretrained",
        ("a library's PretrainedModel", "_resolve_model_file_path", "while a pipeline is built",
         "A rank would read only the file of its own number, which holds other layers at another cut.")),
    *_in("paddle_ucx.backend.empty_optimizers",
        ("Optimizer, AdamW and Momentum", "__init__", "from first use",
         "They fail without a parameter, and a pipeline rank may have none."),
        ("DygraphShardingOptimizerV2", "_build_comm_buffers _collect_comm_buffers _assign_slice_grad",
         "from first use",
         "They refuse the frozen parameter that such an optimizer gets.")),
    *_in("paddle_ucx.backend.linears",
        ("linear layers", "forward linear", _STEP,
         "Their weight gradients are computed later than their input gradients.")),
    *_in("paddle_ucx.backend.weight_proxies",
        ("a linear layer's weight", "_register_grad_hook _remove_grad_hook _register_backward_hook", _STEP,
         "During a pass the weight stands for a proxy, and a new hook must go to the weight itself.")),
    *_in("paddle_ucx.backend.grad_calls",
        ("core.eager", "run_partial_grad", _STEP, "A gradient that the model takes by itself is not split.")),
    *_in("paddle_ucx.backend.autograd",
        ("WeightGradStore", "enabled cache", _STEP,
         "The schedule runs the weight gradients that a model defers there.")),
    *_in("paddle_ucx.backend.layers",
        ("a fused RowSequenceParallelLinear", "mp_scale", _STEP,
         "Each rank would get the bias's full gradient, and the ranks sum them.")),
    *_in("paddle_ucx.backend.amp",
        ("a GradScaler", "scale", _STEP,
         "It turns itself off outside a float16 guard, which only one rank would notice.")),
    *_in("paddle_ucx.backend.overlap",
        ("the classes of a model's schedule nodes", "forward backward", _STEP,
         "In overlapped_forward_backward a node must wait for the events of its inputs."),
        ("paddle.device.stream_guard", "__enter__", _STEP,
         "Work on pp_stream must wait for the stage's other outputs.")),

    # Paddle 2.6's Engine
    *_in("legacy_migration.runtime.compatibility",
        ("auto_parallel and its modules", "Engine shard_tensor shard_op fetch use_new_executor", _INSTALL,
         "They are gone from Paddle 3, or fail there."),
        ("fleet and paddle.base.core", "fleet_executor_utils FLEET_EXECUTOR_CORE", _INSTALL,
         "Old jobs import the fleet executor's module, and the classes that this constant names."),
        ("paddle", "set_flags", _INSTALL, "Old jobs set flags that were removed or renamed."),
        ("paddle", "enable_static", _INSTALL, "Today's Engine makes its programs from a dynamic model."),
        ("the optimizer classes", "__init__", "from first use",
         "After enable_static an optimizer needed no parameters.")),
    *_in("legacy_migration.runtime.annotations",
        ("ProcessMesh", "__enter__ __exit__", _BUILD, "`with mesh` fails on PIR programs.")),
    *_in("legacy_migration.runtime.communication",
        ("ProcessGroup", "instantiate", _BUILD, "It raises on the CPU.")),
    *_in("legacy_migration.runtime.fallbacks",
        ("Paddle's flags", "FLAGS_fast_eager_deletion_mode", "from first use",
         "On a custom device, a copy would be freed before a kernel has read it."),
        ("Paddle's flags", "FLAGS_benchmark", "in an Engine's run",
         "An operator that falls back to the CPU would read its input before the device has written it.")),
    *_in("legacy_migration.runtime.optimizer_patches",
        ("the gradient merge pass", "_pir_append_scale_op", _BUILD,
         "The Engine averages the gradients itself, and in a pipeline no setting turns this off."),
        ("ClipGradByValue", "_pir_clip", _BUILD, "It has no implementation for PIR programs."),
        ("paddle._C_ops", "rmsprop_", _BUILD, "It crashes if it gets a mean gradient without `centered`."),
        ("paddle.amp", "GradScaler", _BUILD, "The loss is scaled as on 2.6."),
        ("an optimizer", "_apply_optimize apply_gradients", _BUILD,
         "to_static drops each parameter's regularizer and learning rate factor.")),
    *_in("legacy_migration.runtime.precision",
        ("data_feeder", "check_dtype", _BUILD, "Layers such as MSELoss refuse values that AMP has cast."),
        ("a mixed precision optimizer", "_check_finite_and_unscale backward _set_auxiliary_var", _BUILD,
         "Gradients are unscaled and averaged, and an overflow is handled, as on 2.6.")),
    *_in("legacy_migration.runtime.program",
        ("libpaddle.pir", "apply_dist2dense_pass", _BUILD, "Our passes must run right after it."),
        ("the recompute pass", "_apply_single_impl", _BUILD, "It fails if nothing is marked for it."),
        ("ProgramHelper", "init_pir", _BUILD,
         "It serves only training, and takes the weights away from the model."),
        ("pir_pass", "get_pp_stage_by_pp_degree", _BUILD, "It takes the stages for consecutive ranks."),
        ("the cache of an Engine's executor", "get_pir_program_and_executor", "from first use",
         "Its key is the program's text, which is slow to print.")),
    *_in("legacy_migration.runtime.randomness",
        ("the recompute pass", "is_seed_used_by_dropout", _BUILD,
         "A random operator that cannot be repeated must not be recomputed.")),
]
# fmt: on
