#pragma once

// The one place that includes the vendor's runtime. Taut is written in CUDA's names, which map to HIP's here.

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#if TAUT_HIP

#ifdef __HIP__
#include <hip/hip_runtime.h>
#else
#include <hip/hip_runtime_api.h>
#endif

#define cudaDeviceGetAttribute hipDeviceGetAttribute
#define cudaDriverGetVersion hipDriverGetVersion
#define cudaErrorNotReady hipErrorNotReady
#define cudaErrorStreamCaptureImplicit hipErrorStreamCaptureImplicit
#define cudaError_t hipError_t
#define cudaEventCreateWithFlags hipEventCreateWithFlags
#define cudaEventDefault hipEventDefault
#define cudaEventDestroy hipEventDestroy
#define cudaEventDisableTiming hipEventDisableTiming
#define cudaEventElapsedTime hipEventElapsedTime
#define cudaEventRecord hipEventRecord
#define cudaEventSynchronize hipEventSynchronize
#define cudaEvent_t hipEvent_t
#define cudaFree hipFree
#define cudaGetDevice hipGetDevice
#define cudaGetDeviceCount hipGetDeviceCount
#define cudaGetDeviceProperties hipGetDeviceProperties
#define cudaGetErrorName hipGetErrorName
#define cudaGetErrorString hipGetErrorString
#define cudaGetLastError hipGetLastError
#define cudaGraphAddChildGraphNode hipGraphAddChildGraphNode
#define cudaGraphDestroy hipGraphDestroy
#define cudaGraphExecDestroy hipGraphExecDestroy
#define cudaGraphExecKernelNodeSetParams hipGraphExecKernelNodeSetParams
#define cudaGraphExec_t hipGraphExec_t
#define cudaGraphGetNodes hipGraphGetNodes
#define cudaGraphLaunch hipGraphLaunch
#define cudaGraphNode_t hipGraphNode_t
#define cudaGraph_t hipGraph_t
#define cudaKernelNodeParams hipKernelNodeParams
#define cudaLaunchKernel hipLaunchKernel
#define cudaMalloc hipMalloc
#define cudaMemGetInfo hipMemGetInfo
#define cudaMemcpyAsync hipMemcpyAsync
#define cudaMemcpyDefault hipMemcpyDefault
#define cudaMemsetAsync hipMemsetAsync
#define cudaSetDevice hipSetDevice
#define cudaStreamBeginCapture hipStreamBeginCapture
#define cudaStreamCaptureMode hipStreamCaptureMode
#define cudaStreamCaptureModeRelaxed hipStreamCaptureModeRelaxed
#define cudaStreamCaptureModeThreadLocal hipStreamCaptureModeThreadLocal
#define cudaStreamCaptureStatus hipStreamCaptureStatus
#define cudaStreamCaptureStatusActive hipStreamCaptureStatusActive
#define cudaStreamCaptureStatusNone hipStreamCaptureStatusNone
#define cudaStreamCreateWithFlags hipStreamCreateWithFlags
#define cudaStreamDestroy hipStreamDestroy
#define cudaStreamEndCapture hipStreamEndCapture
#define cudaStreamIsCapturing hipStreamIsCapturing
#define cudaStreamNonBlocking hipStreamNonBlocking
#define cudaStreamQuery hipStreamQuery
#define cudaStreamSynchronize hipStreamSynchronize
#define cudaStreamWaitEvent hipStreamWaitEvent
#define cudaStream_t hipStream_t
#define cudaSuccess hipSuccess
#define cudaThreadExchangeStreamCaptureMode hipThreadExchangeStreamCaptureMode

#define cudaDevAttrIntegrated hipDeviceAttributeIntegrated
#define cudaDeviceProp hipDeviceProp_t
#define cudaFreeHost hipHostFree
#define cudaHostAlloc hipHostMalloc
#define cudaHostAllocMapped hipHostMallocMapped

#else
#include <cuda_runtime_api.h>
#endif

namespace taut::gpu {

/// Throws an Error that says what was being done, unless `status` is success.
void check(cudaError_t status, std::string_view action);

/// The runtime's words for `status`, and its name.
std::string describe(cudaError_t status);

/// Keeps the next launch from reporting an error that has been dealt with.
inline void clear_error() { static_cast<void>(cudaGetLastError()); }

/// A capture in progress: its graph, and the nodes that the next one will wait for.
struct CaptureDependencies {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  const cudaGraphNode_t* nodes = nullptr;
  std::size_t count = 0;
};

// Calls that differ by more than their names.

#if TAUT_HIP

constexpr std::string_view kVendor = "HIP";

// Older runtimes answer "invalid device" when there is none.
inline bool means_no_device(hipError_t status) { return status == hipErrorNoDevice || status == hipErrorInvalidDevice; }

inline std::string architecture_of(const hipDeviceProp_t& properties) {
  const std::string_view target = properties.gcnArchName;
  return std::string(target.substr(0, target.find(':')));
}

inline hipError_t instantiate(hipGraphExec_t* executable, hipGraph_t graph) {
  return hipGraphInstantiate(executable, graph, nullptr, nullptr, 0);
}

inline hipError_t patch(hipGraphExec_t executable, hipGraph_t graph) {
  hipGraphNode_t culprit = nullptr;
  hipGraphExecUpdateResult result{};
  return hipGraphExecUpdate(executable, graph, &culprit, &result);
}

inline hipError_t query_capture_dependencies(hipStream_t stream, CaptureDependencies& out) {
  unsigned long long id = 0;
  return hipStreamGetCaptureInfo_v2(stream, &out.status, &id, &out.graph, &out.nodes, &out.count);
}

inline hipError_t set_capture_dependency(hipStream_t stream, hipGraphNode_t node) {
  return hipStreamUpdateCaptureDependencies(stream, &node, 1, hipStreamSetCaptureDependencies);
}

#else

constexpr std::string_view kVendor = "CUDA";

inline bool means_no_device(cudaError_t status) {
  return status == cudaErrorNoDevice || status == cudaErrorStubLibrary;
}

inline std::string architecture_of(const cudaDeviceProp& properties) {
  return "sm_" + std::to_string(properties.major * 10 + properties.minor);
}

inline cudaError_t instantiate(cudaGraphExec_t* executable, cudaGraph_t graph) {
  return cudaGraphInstantiate(executable, graph, 0);
}

inline cudaError_t patch(cudaGraphExec_t executable, cudaGraph_t graph) {
  cudaGraphExecUpdateResultInfo result{};
  return cudaGraphExecUpdate(executable, graph, &result);
}

#if CUDART_VERSION < 13000
// CUDA 13 gave these forms, which know of edge data, the plain names.
#define TAUT_WITH_EDGES(name, version) name##_##version
#else
#define TAUT_WITH_EDGES(name, version) name
#endif

inline cudaError_t query_capture_dependencies(cudaStream_t stream, CaptureDependencies& out) {
  const cudaGraphEdgeData* edges = nullptr;
  return TAUT_WITH_EDGES(cudaStreamGetCaptureInfo, v3)(stream, &out.status, nullptr, &out.graph, &out.nodes, &edges,
                                                       &out.count);
}

inline cudaError_t set_capture_dependency(cudaStream_t stream, cudaGraphNode_t node) {
  return TAUT_WITH_EDGES(cudaStreamUpdateCaptureDependencies, v2)(stream, &node, nullptr, 1,
                                                                  cudaStreamSetCaptureDependencies);
}

inline cudaError_t add_node(cudaGraphNode_t* node, cudaGraph_t graph, std::span<const cudaGraphNode_t> after,
                            cudaGraphNodeParams& parameters) {
  return TAUT_WITH_EDGES(cudaGraphAddNode, v2)(node, graph, after.data(), nullptr, after.size(), &parameters);
}

#endif

}  // namespace taut::gpu
