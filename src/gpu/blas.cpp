#include "gpu/blas.h"

#include <cublasLt.h>
#include <dlfcn.h>

#include <array>
#include <bit>
#include <map>
#include <mutex>

#include "core/fail.h"

namespace taut::gpu {
namespace {

void* library() {
  static void* const handle = [] {
    const std::string name = concat("libcublasLt.so.", CUBLAS_VER_MAJOR);
    // A toolkit's installer need not put it on the loader's path.
    for (const std::string& path : {name, TAUT_CUDA_LIBRARY_DIR "/" + name}) {
      if (void* opened = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) return opened;
    }
    fail("cannot load ", name, ": install the CUDA toolkit, or add its libraries to LD_LIBRARY_PATH");
  }();
  return handle;
}

void* find_symbol(const char* name) {
  void* symbol = dlsym(library(), name);
  if (symbol == nullptr) fail("cuBLASLt lacks ", name);
  return symbol;
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define TAUT_BLAS(name)                                                                 \
  ([] {                                                                                 \
    static const auto function = reinterpret_cast<decltype(&name)>(find_symbol(#name)); \
    return function;                                                                    \
  }())
// NOLINTEND(bugprone-macro-parentheses)

void check_blas(cublasStatus_t status, const char* action) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt failed to ", action, ": ", TAUT_BLAS(cublasLtGetStatusString)(status));
}

cudaDataType cuda_type(DType dtype) {
  constexpr std::array kTypes = {CUDA_R_32F, CUDA_R_16BF, CUDA_R_16F, CUDA_R_64F};
  return kTypes.at(static_cast<std::size_t>(dtype));
}

/// All that decides which kernel reads or writes a matrix.
struct Storage {
  DType dtype;
  int rows;
  int columns;
  int batch;
  std::size_t pitch;
  std::size_t stride;
  bool transposed;
  std::uint32_t alignment;

  auto operator<=>(const Storage&) const = default;

  [[nodiscard]] cublasLtMatrixLayoutOpaque_t describe() const {
    cublasLtMatrixLayoutOpaque_t layout{};
    check_blas(TAUT_BLAS(cublasLtMatrixLayoutInit_internal)(&layout, sizeof(layout), cuda_type(dtype),
                                                            transposed ? rows : columns, transposed ? columns : rows,
                                                            static_cast<std::int64_t>(pitch)),
               "describe a matrix");
    const auto set = [&](cublasLtMatrixLayoutAttribute_t attribute, auto value) {
      check_blas(TAUT_BLAS(cublasLtMatrixLayoutSetAttribute)(&layout, attribute, &value, sizeof(value)),
                 "describe a matrix");
    };
    if (batch > 1) {
      set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, batch);
      set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, stride);
    }
    return layout;
  }
};

Storage storage_of(DType dtype, const Operand& operand, int rows, int columns, int batch) {
  const std::uint32_t alignment = 1U << std::countr_zero(reinterpret_cast<std::uintptr_t>(operand.data) | 16U);
  return {dtype, rows, columns, batch, operand.pitch, operand.stride, operand.transposed, alignment};
}

/// cuBLAS is column-major, so it computes the transpose, and its A, B and C are these in turn: right, left, out.
using Shapes = std::array<Storage, 3>;

struct Plan {
  cublasLtMatmulDescOpaque_t operation{};
  cublasLtMatrixLayoutOpaque_t a;
  cublasLtMatrixLayoutOpaque_t b;
  cublasLtMatrixLayoutOpaque_t c;
  cublasLtMatmulHeuristicResult_t choice{};

  Plan(cublasLtHandle_t handle, const Shapes& shapes)
      : a(shapes[0].describe()), b(shapes[1].describe()), c(shapes[2].describe()) {
    const bool doubles = shapes[0].dtype == DType::float64;
    check_blas(TAUT_BLAS(cublasLtMatmulDescInit_internal)(&operation, sizeof(operation),
                                                          doubles ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F,
                                                          doubles ? CUDA_R_64F : CUDA_R_32F),
               "describe a product");
    for (const auto& [attribute, storage] :
         {std::pair(CUBLASLT_MATMUL_DESC_TRANSA, shapes[0]), {CUBLASLT_MATMUL_DESC_TRANSB, shapes[1]}}) {
      const cublasOperation_t use = storage.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
      check_blas(TAUT_BLAS(cublasLtMatmulDescSetAttribute)(&operation, attribute, &use, sizeof(use)),
                 "describe a product");
    }

    cublasLtMatmulPreferenceOpaque_t preference{};
    check_blas(TAUT_BLAS(cublasLtMatmulPreferenceInit_internal)(&preference, sizeof(preference)), "set a preference");
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      check_blas(TAUT_BLAS(cublasLtMatmulPreferenceSetAttribute)(&preference, attribute, &value, sizeof(value)),
                 "set a preference");
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{Blas::kWorkspaceBytes});
    // The other schemes round partial sums to the output type.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, shapes[0].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, shapes[1].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, shapes[2].alignment);
    prefer(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, shapes[2].alignment);
    int found = 0;
    check_blas(
        TAUT_BLAS(cublasLtMatmulAlgoGetHeuristic)(handle, &operation, &a, &b, &c, &c, &preference, 1, &choice, &found),
        "choose a kernel");
    if (found == 0)
      fail("cuBLASLt has no kernel for ", shapes[2].rows, " x ", shapes[2].columns, " x ", shapes[0].rows);
  }
};

}  // namespace

struct Blas::State {
  std::shared_ptr<cublasLtContext> handle;
  std::mutex mutex;
  std::map<Shapes, Plan> plans;

  /// Under the mutex.
  Plan& plan_for(const Product& product) {
    const Shapes shapes{storage_of(product.dtype, product.right, product.depth, product.columns, product.batch),
                        storage_of(product.dtype, product.left, product.rows, product.depth, product.batch),
                        storage_of(product.out_dtype, {product.out, product.out_pitch, product.out_stride},
                                   product.rows, product.columns, product.batch)};
    constexpr std::size_t kMaxPlans = 16384;
    if (plans.size() > kMaxPlans) plans.clear();
    return plans.try_emplace(shapes, handle.get(), shapes).first->second;
  }
};

void Blas::require_library() { library(); }

Blas::Blas() : state_(std::make_unique<State>()) {
  cublasLtHandle_t handle = nullptr;
  check_blas(TAUT_BLAS(cublasLtCreate)(&handle), "start");
  state_->handle.reset(handle, TAUT_BLAS(cublasLtDestroy));
}

Blas::~Blas() = default;

void Blas::prepare(const Product& product) {
  const std::lock_guard lock(state_->mutex);
  state_->plan_for(product);
}

void Blas::multiply(const Product& product, void* workspace, cudaStream_t stream) {
  const std::lock_guard lock(state_->mutex);
  Plan& plan = state_->plan_for(product);
  const auto run = [&]<class Scalar>(Scalar alpha) {
    const Scalar beta = product.accumulate ? 1 : 0;
    check_blas(TAUT_BLAS(cublasLtMatmul)(state_->handle.get(), &plan.operation, &alpha, product.right.data, &plan.a,
                                         product.left.data, &plan.b, &beta, product.out, &plan.c, product.out, &plan.c,
                                         &plan.choice.algo, workspace, kWorkspaceBytes, stream),
               "multiply");
  };
  product.dtype == DType::float64 ? run(product.scale) : run(static_cast<float>(product.scale));
}

}  // namespace taut::gpu
