#pragma once

// Access to the variables and operand stack of a running CPython frame, for which there is no public API.

#include <Python.h>

namespace taut::bindings {

/// The index, in code units, of the instruction that `frame` is about to execute.
int get_instruction_index(PyFrameObject* frame);

/// A borrowed reference from `frame`'s array of variables, cells and operands, or null for a slot without an object.
/// A negative `index` counts from the top of the operand stack, which CPython 3.12 and 3.13 do not store.
PyObject* get_frame_slot(PyFrameObject* frame, Py_ssize_t index);

}  // namespace taut::bindings
