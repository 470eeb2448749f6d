import importlib.util
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

# Built as Triton 3.6 builds a launcher: with single-phase initialisation, and no state of its own.
SOURCE = """
#include <Python.h>
static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, "launcher", NULL, -1};
PyMODINIT_FUNC PyInit_launcher(void) {
    PyObject *module = PyModule_Create(&definition);
    PyModule_AddIntConstant(module, "signature", NUMBER);
    return module;
}
"""


def test_each_kernel_keeps_its_own_launcher(tmp_path, monkeypatch):
    build = pytest.importorskip("triton.runtime.build")
    importlib.import_module("trunkline.worker.kernels.fast.runtime.launch")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    create = importlib.util.module_from_spec

    def create_slowly(spec):
        time.sleep(0.002)  # So that the threads overlap here.
        return create(spec)

    monkeypatch.setattr(importlib.util, "module_from_spec", create_slowly)

    def load(number):
        return build.compile_module_from_src(SOURCE.replace("NUMBER", str(number)), "launcher")

    numbers = [0, 1] * 50
    in_turn = [load(number) for number in numbers]
    with ThreadPoolExecutor(4) as pool:
        at_once = list(pool.map(load, numbers))
    assert [module.signature for module in in_turn] == numbers
    assert [module.signature for module in at_once] == numbers
