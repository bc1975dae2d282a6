import subprocess
import sys


def test_importing_pulsejax_imports_neither_library():
    program = "import sys, pulsejax; print(*{'torch', 'onnx', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.split() == []
