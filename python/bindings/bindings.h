#pragma once

#include <nanobind/nanobind.h>

#include <string>

/// Decodes an error or a warning. A path in it may hold bytes that are not UTF-8, which become escapes.
inline nanobind::str decode_message(const std::string& message) {
  return nanobind::steal<nanobind::str>(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
}

void bind_bench(nanobind::module_& parent);
void bind_graph(nanobind::module_& parent);
void bind_images(nanobind::module_& module);
void bind_lm(nanobind::module_& module);
void bind_sphere(nanobind::module_& parent);
