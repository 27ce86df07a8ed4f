#include "sphere/passes.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace taut::sphere {
namespace {

std::size_t area(Extent extent) { return static_cast<std::size_t>(extent.rows) * extent.columns; }

Field view_of(Tensor tensor, Channels channels, Extent extent, int item, int row) {
  const std::size_t group_stride = area(extent) * channels.per_group;
  const Field whole{static_cast<std::byte*>(tensor.data), tensor.dtype, group_stride * channels.groups, group_stride,
                    area(extent)};
  return whole.advanced(whole.offset(item, 0, 0) + area({row, extent.columns}));
}

/// Scratch in which the items of a plane follow one another.
Field take_field(Arena& arena, DType dtype, bool split, int groups, int planes, std::size_t pixels) {
  // Aligned, with room for a zero after the last pixel, and no power of two, which would crowd one cache set.
  const std::size_t pitch = round_up(pixels + 1, 64) | 64;
  const std::size_t size = pitch * planes * groups;
  return {arena.take(size * size_of(dtype) * (split ? 2 : 1)), dtype, 0, pitch * planes, pitch, split ? size : 0};
}

Field with_items(Field field, std::size_t pixels_per_item) {
  field.item_stride = pixels_per_item;
  return field;
}

}  // namespace

Pass::Pass(Device& device, const Call& call, const Spec& spec)
    : device_(device),
      call_(call),
      spec_(spec),
      mixer_(device.make_mixer(spec.layout, expanding() ? spec.bias : Tensor{})),
      format_(mixer_->format()),
      outer_(expanding() ? spec.stencil->stencil().source : spec.stencil->stencil().target),
      narrow_(expanding() ? spec.stencil->stencil().target : spec.stencil->stencil().source) {
  // A float16 intermediate is kept at the size of its input, however small or large the filters are.
  if (expanding() && format_.dtype == DType::float16 && spec.stencil->gain() > 0) {
    wide_scale_ = std::ldexp(0.5, -std::ilogb(spec.stencil->gain()));
  }
  plan_bands();
}

Channels Pass::outer_channels(int items) const {
  return {items, call_.groups, spec_.layout.wide / spec_.layout.functions};
}
Channels Pass::narrow_channels(int items) const { return {items, call_.groups, spec_.layout.narrow}; }
Field Pass::outer_view(Tensor tensor, int item, int row) const {
  return view_of(tensor, outer_channels(1), outer_, item, row);
}
Field Pass::narrow_view(Tensor tensor, int item, int row) const {
  return view_of(tensor, narrow_channels(1), narrow_, item, row);
}

bool Pass::stages_input() const {
  const DType dtype = narrow_input().dtype;
  const bool readable = dtype == format_.dtype || (dtype == DType::float32 && format_.reads_float32);
  return narrow_input().data != nullptr && (items_ > 1 || !readable);
}

bool Pass::stages_result() const {
  const DType dtype = spec_.result.dtype;
  const bool writable = dtype == format_.result_dtype || (dtype == DType::float32 && format_.writes_float32);
  return expanding() && spec_.result.data != nullptr &&
         (items_ > 1 || !writable || (spec_.bias.data != nullptr && !format_.adds_bias));
}

void Pass::plan_bands() {
  const Stencil& stencil = spec_.stencil->stencil();
  const int rows = stencil.target.rows;
  const std::size_t planes = std::max(spec_.layout.wide, spec_.layout.narrow);
  const std::size_t bytes_per_pixel = size_of(device_.working_dtype()) * call_.groups * planes;
  const std::size_t elements = area(outer_) * outer_channels(1).count() + area(narrow_) * narrow_channels(1).count();
  constexpr std::size_t kMaxPixels = 1 << 30;
  const std::size_t pixels =
      std::min(kMaxPixels, call_.band_bytes > 0 ? call_.band_bytes / bytes_per_pixel
                                                : device_.band_pixels(bytes_per_pixel, elements));
  items_ = static_cast<int>(std::clamp<std::size_t>(pixels / std::max(area(narrow_), area(outer_)), 1, call_.batch));

  int wide_rows = std::max(static_cast<int>(pixels / narrow_.columns), 1);
  // When reducing, neighbouring bands both compute the rows between them, so bands must not be thin.
  if (!expanding()) wide_rows = std::max(wide_rows, 4 * source_rows(stencil, {rows / 2, rows / 2 + 1}).count());
  const int band_rows =
      round_up(ceil_div(rows, ceil_div(narrow_.rows, wide_rows)), device_.band_multiple(stencil, spec_.direction));
  for (int first = 0; first < rows; first += band_rows) {
    const RowRange target{first, std::min(first + band_rows, rows)};
    bands_.push_back({target, expanding() ? target : source_rows(stencil, target)});
  }
}

void Pass::reserve(Arena& arena) {
  const WeightLayout& layout = spec_.layout;
  int rows = 0;
  for (const Band& band : bands_) rows = std::max(rows, band.wide.count());
  const std::size_t pixels = area({rows, narrow_.columns}) * items_;
  // Only the correlation splits its result; what it reads is whole.
  wide_ = take_field(arena, expanding() ? format_.dtype : format_.result_dtype, expanding() && format_.split,
                     layout.groups, layout.wide + format_.spare_planes, pixels);
  if (stages_input())
    staged_input_ = take_field(arena, format_.dtype, format_.split, layout.groups, layout.narrow, pixels);
  if (stages_result())
    staged_result_ = take_field(arena, format_.result_dtype, false, layout.groups, layout.narrow, pixels);
  if (expanding() && spec_.source.dtype != device_.working_dtype()) {
    staged_outer_ = with_items(take_field(arena, device_.working_dtype(), false, layout.groups,
                                          outer_channels(1).per_group, area(outer_) * items_),
                               area(outer_));
  }
  mixer_->reserve(arena, pixels, spec_.dweight.data != nullptr);
}

/// Comes after the first large launch, so that a GPU works while the host queues these small ones.
void Pass::prepare_mixer() {
  if (std::exchange(mixer_prepared_, true)) return;
  if (spec_.result.data != nullptr) mixer_->load_weights(spec_.weight, spec_.direction, wide_);
  if (spec_.dweight.data != nullptr) mixer_->clear_gradient();
}

void Pass::run() {
  if (!call_.gpu && spec_.result.data != nullptr) {
    const Field view = expanding() ? narrow_view(spec_.result, 0, 0) : outer_view(spec_.result, 0, 0);
    prefer_huge_pages(view.data, view.item_stride * call_.batch * size_of(view.dtype));
  }
  for (int item = 0; item < call_.batch; item += items_) {
    const int items = std::min(items_, call_.batch - item);
    expanding() ? expand(item, items) : reduce(item, items);
  }
  if (spec_.dweight.data != nullptr) mixer_->store_gradient(spec_.dweight, 1 / wide_scale_);
}

Field Pass::read_narrow(int item, int items, RowRange rows) {
  const Field view = narrow_view(narrow_input(), item, rows.first);
  if (!stages_input()) return view;
  const int pixels = rows.count() * narrow_.columns;
  device_.copy(view, with_items(staged_input_, pixels), narrow_channels(items), pixels, {});
  return staged_input_;
}

void Pass::expand(int item, int items) {
  Field source = outer_view(spec_.source, item, 0);
  if (staged_outer_.data != nullptr) {
    device_.copy(source, staged_outer_, outer_channels(items), static_cast<int>(area(outer_)), {});
    source = staged_outer_;
  }
  for (const Band& band : bands_) {
    const int pixels = band.target.count() * narrow_.columns;
    device_.correlate(*spec_.stencil, {Direction::expand, outer_channels(items), band.target, source, 0,
                                       with_items(wide_, pixels), wide_scale_});
    prepare_mixer();
    if (spec_.dweight.data != nullptr)
      mixer_->add_gradient(read_narrow(item, items, band.target), wide_, pixels * items);
    if (spec_.result.data == nullptr) continue;
    const Field result = narrow_view(spec_.result, item, band.target.first);
    mixer_->contract(wide_, stages_result() ? staged_result_ : result, pixels * items, 1 / wide_scale_);
    if (!stages_result()) continue;
    device_.copy(with_items(staged_result_, pixels), result, narrow_channels(items), pixels,
                 format_.adds_bias ? Tensor{} : spec_.bias);
  }
}

void Pass::reduce(int item, int items) {
  for (const Band& band : bands_) {
    const int pixels = band.wide.count() * narrow_.columns;
    const Field narrow = read_narrow(item, items, band.wide);
    prepare_mixer();
    mixer_->spread(narrow, wide_, pixels * items);
    device_.correlate(*spec_.stencil,
                      {Direction::reduce, outer_channels(items), band.target, with_items(wide_, pixels),
                       band.wide.first, outer_view(spec_.result, item, band.target.first), 1, spec_.bias});
  }
}

}  // namespace taut::sphere
