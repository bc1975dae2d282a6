"""XLA's flags for tiny programs, which cost far more to compile than to run."""

import importlib.metadata

FLAGS = [
    "--xla_backend_optimization_level=0",
    "--xla_llvm_disable_expensive_passes=true",
    "--xla_cpu_parallel_codegen_split_count=1",
    "--xla_gpu_autotune_level=0",
]
if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it has dropped
    FLAGS.append("--xla_cpu_use_fusion_emitters=false")
