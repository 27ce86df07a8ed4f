#include "graph_frames.h"

#include <frameobject.h>

#include <bit>

#if PY_VERSION_HEX >= 0x030B0000
#define Py_BUILD_CORE  // NOLINT(readability-identifier-naming)
#include <internal/pycore_frame.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#endif
#endif

namespace taut::bindings {

#if PY_VERSION_HEX < 0x030B0000

int get_instruction_index(PyFrameObject* frame) { return frame->f_lasti; }

PyObject* get_frame_slot(PyFrameObject* frame, Py_ssize_t index) {
  return (index < 0 ? frame->f_valuestack + frame->f_stackdepth : frame->f_localsplus)[index];
}

#else

int get_instruction_index(PyFrameObject* frame) { return PyFrame_GetLasti(frame) / 2; }

PyObject* get_frame_slot(PyFrameObject* frame, Py_ssize_t index) {
  const _PyInterpreterFrame* state = frame->f_frame;
  const auto* slots = state->localsplus;
#if PY_VERSION_HEX < 0x030E0000
  return slots[index < 0 ? state->stacktop + index : index];
#else
  // The two low bits of a slot are a tag: both are set for an unboxed integer, and one for a borrowed reference.
  constexpr uintptr_t kTagMask = 3;
  const uintptr_t bits = (index < 0 ? state->stackpointer : slots)[index].bits;
  return (bits & kTagMask) == kTagMask ? nullptr : std::bit_cast<PyObject*>(bits & ~kTagMask);
#endif
}

#endif

}  // namespace taut::bindings
