// The runtime's calls that capture and launch graphs.
#include <algorithm>
#include <set>

#include "calls.h"

using namespace soft;

constexpr double SHORTEST_NODE_SECONDS = 1.4e-6;

struct CUgraph_st {
    std::vector<Node> nodes;
};

// Each chain of nodes gets a hidden stream, so that races between branches are seen too.
struct CUgraphExec_st {
    std::vector<Node> nodes;
    std::vector<Stream*> branches, branch_of_node;
    std::vector<Point> ends;  // of its last launch, which the next one follows
};

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
    ENTER(RUNTIME);
    Stream* stream = stream_of(handle);
    if (stream->legacy) return cudaErrorStreamCaptureUnsupported;
    if (stream->capture) return cudaErrorIllegalState;
    begin_capture(stream, mode);
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
    ENTER(RUNTIME);
    Stream* stream = stream_of(handle);
    if (stream->legacy && a_blocking_stream_is_capturing()) return cudaErrorStreamCaptureImplicit;
    if (!stream->capture) *status = cudaStreamCaptureStatusNone;
    else if (stream->capture->spoilt) *status = cudaStreamCaptureStatusInvalidated;
    else *status = cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

static bool all_joined(const Capture& capture) {
    std::vector<bool> joined(capture.nodes.size());
    for (int tip : capture.origin->tips) joined[tip] = true;
    for (int n = joined.size(); n--;) {
        if (!joined[n]) return false;
        for (int earlier : capture.nodes[n].after) joined[earlier] = true;
    }
    return true;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
    ENTER(RUNTIME);
    Stream* stream = stream_of(handle);
    auto capture = stream->capture;
    if (!capture) return cudaErrorIllegalState;
    if (capture->origin != stream) return spoil(*capture, cudaErrorStreamCaptureUnmatched);
    capture->open = false;
    for (Stream* member : capture->members) member->capture = nullptr;
    if (capture->spoilt) return cudaErrorStreamCaptureInvalidated;
    if (!all_joined(*capture)) return cudaErrorStreamCaptureUnjoined;
    *graph = new CUgraph_st{std::move(capture->nodes)};
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t graph, unsigned long long) {
    ENTER(RUNTIME);
    auto exec = *made = new CUgraphExec_st{graph->nodes};
    std::set<int> chain_ends;
    for (auto& node : exec->nodes) {
        auto end = std::ranges::find_if(node.after, [&](int n) { return chain_ends.contains(n); });
        Stream* branch;
        if (end == node.after.end()) {
            branch = exec->branches.emplace_back(new_stream(false, 0));
        } else {
            branch = exec->branch_of_node[*end];
            chain_ends.erase(*end);
        }
        chain_ends.insert(exec->branch_of_node.size());
        exec->branch_of_node.push_back(branch);
    }
    return cudaSuccess;
}

static double longest_path_seconds(const std::vector<Node>& nodes) {
    std::vector<double> ends;
    for (auto& node : nodes) {
        double start = 0;
        for (int earlier : node.after) start = std::max(start, ends[earlier]);
        ends.push_back(start + std::max(node.work.seconds, SHORTEST_NODE_SECONDS));
    }
    return ends.empty() ? 0 : std::ranges::max(ends);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t handle) {
    cost(4);
    ENTER(RUNTIME);
    Stream* stream = stream_for_work(handle);
    if (stream->capture) return spoil(*stream->capture, cudaErrorStreamCaptureUnsupported);
    if (timing) return submit(stream, {"graph", [] {}, longest_path_seconds(exec->nodes)});

    if (Status status = submit(stream, {}, exec->ends)) return status;
    std::vector<Point> node_ends;
    for (auto& node : exec->nodes) {
        std::vector<Point> after{stream->end()};
        for (int earlier : node.after) after.push_back(node_ends[earlier]);
        Stream* branch = exec->branch_of_node[node_ends.size()];
        submit(branch, node.work, after);
        node_ends.push_back(branch->end());
    }
    exec->ends.clear();
    for (Stream* branch : exec->branches) exec->ends.push_back(branch->end());
    return submit(stream, {}, exec->ends);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t, cudaStream_t) { return cudaSuccess; }

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) {
    ENTER(RUNTIME);
    for (Stream* branch : exec->branches) retire(branch);
    delete exec;
    return cudaSuccess;
}
