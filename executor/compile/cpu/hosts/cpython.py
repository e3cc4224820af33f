"""The functions of CPython's C interface that the binding imports. Every version from 3.11 on exports them."""

from pir.dialects.types import F64, I32, I64
from pir.executor.compile.cpu.llvm.code import PTR
from pir.executor.compile.cpu.llvm.routine import Import

retain = Import("Py_IncRef", (PTR,))
release = Import("Py_DecRef", (PTR,))
"""Both take null too."""
release_the_gil = Import("PyEval_SaveThread", (), PTR)
take_the_gil = Import("PyEval_RestoreThread", (PTR,))
thread_number = Import("PyThread_get_thread_ident", (), PTR)
call = Import("PyObject_Vectorcall", (PTR, PTR, I64, PTR), PTR)
attribute = Import("PyObject_GetAttr", (PTR, PTR), PTR)
item = Import("PyObject_GetItem", (PTR, PTR), PTR)
in_dict = Import("PyDict_GetItemWithError", (PTR, PTR), PTR)
in_class = Import("_PyType_Lookup", (PTR, PTR), PTR)
"""The results of both are borrowed."""
variable = Import("PyContextVar_Get", (PTR, PTR, PTR), I32)
tuple_length = Import("PyTuple_Size", (PTR,), I64)
length = Import("PyObject_Size", (PTR,), I64)
pending_error = Import("PyErr_Occurred", (), PTR)
error_is = Import("PyErr_ExceptionMatches", (PTR,), I32)
set_error = Import("PyErr_SetObject", (PTR, PTR))
fetch_error = Import("PyErr_Fetch", (PTR, PTR, PTR))
restore_error = Import("PyErr_Restore", (PTR, PTR, PTR))
clear_error = Import("PyErr_Clear")
to_address = Import("PyLong_AsVoidPtr", (PTR,), PTR)
to_integer = Import("PyLong_AsLongLongAndOverflow", (PTR, PTR), I64)
from_integer = Import("PyLong_FromLongLong", (I64,), PTR)
from_float = Import("PyFloat_FromDouble", (F64,), PTR)
new_list = Import("PyList_New", (I64,), PTR)
set_in_list = Import("PyList_SetItem", (PTR, I64, PTR), I32)
new_capsule = Import("PyCapsule_New", (PTR, PTR, PTR), PTR)
in_capsule = Import("PyCapsule_GetPointer", (PTR, PTR), PTR)
free = Import("PyMem_RawFree", (PTR,))
