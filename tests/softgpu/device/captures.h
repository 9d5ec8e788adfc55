// Stream capture: work becomes a graph's nodes, and some calls are forbidden meanwhile.
// Every function here needs the mutex.
#pragma once
#include <thread>

#include "streams.h"

namespace soft {

struct Node {
    Work work;
    std::vector<int> after;  // indices of earlier nodes
};

struct Capture {
    Stream* origin;
    cudaStreamCaptureMode mode;
    std::thread::id thread;
    std::vector<Stream*> members;
    std::vector<Node> nodes;
    bool open = true, spoilt = false;
};

inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

void begin_capture(Stream*, cudaStreamCaptureMode);
Status add_node(Stream*, Work);
bool a_blocking_stream_is_capturing();

// Each of these spoils the captures that forbid a call, and returns that call's status.
Status spoil(Capture&, Status);
Status spoil_blocking_captures();  // for work on the legacy default stream
Status spoil_all_captures();       // for a wait for the whole device
Status spoil_strict_captures();    // for what CUDA's manual calls "potentially unsafe"

}  // namespace soft
