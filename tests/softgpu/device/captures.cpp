#include "captures.h"

#include <algorithm>

namespace soft {

static auto& captures = *new std::vector<std::shared_ptr<Capture>>;

static auto& open_captures() {
    std::erase_if(captures, [](auto& capture) { return !capture->open; });
    return captures;
}

void begin_capture(Stream* stream, cudaStreamCaptureMode mode) {
    stream->tips.clear();
    stream->capture.reset(new Capture{stream, mode, std::this_thread::get_id(), {stream}});
    open_captures().push_back(stream->capture);
}

Status add_node(Stream* stream, Work work) {
    if (stream->capture->spoilt) return cudaErrorStreamCaptureInvalidated;
    auto& nodes = stream->capture->nodes;
    nodes.push_back({std::move(work), stream->tips});
    stream->tips = {int(nodes.size()) - 1};
    return cudaSuccess;
}

static bool is_on_this_device(const Capture& capture) {
    return std::ranges::any_of(capture.members, [](Stream* s) { return s->device == device; });
}

static bool has_a_blocking_stream(const Capture& capture) {
    auto blocking = [](Stream* stream) { return stream->device == device && stream->blocking; };
    return std::ranges::any_of(capture.members, blocking);
}

// The rules of cudaThreadExchangeStreamCaptureMode.
static bool forbids_unsafe_calls(const Capture& capture) {
    if (capture_mode == cudaStreamCaptureModeRelaxed) return false;
    if (capture.thread == std::this_thread::get_id())
        return capture.mode != cudaStreamCaptureModeRelaxed;
    return capture.mode == cudaStreamCaptureModeGlobal && capture_mode == capture.mode;
}

bool a_blocking_stream_is_capturing() {
    return std::ranges::any_of(open_captures(), [](auto& c) { return has_a_blocking_stream(*c); });
}

Status spoil(Capture& capture, Status status) {
    capture.spoilt = true;
    return status;
}

static Status spoil_each(bool (*forbids)(const Capture&), Status error) {
    Status status = cudaSuccess;
    for (auto& capture : open_captures())
        if (forbids(*capture)) status = spoil(*capture, error);
    return status;
}

Status spoil_blocking_captures() {
    return spoil_each(has_a_blocking_stream, cudaErrorStreamCaptureImplicit);
}

Status spoil_all_captures() {
    return spoil_each(is_on_this_device, cudaErrorStreamCaptureUnsupported);
}

Status spoil_strict_captures() {
    return spoil_each(forbids_unsafe_calls, cudaErrorStreamCaptureUnsupported);
}

}  // namespace soft
