// Thrust's stable sort along the last axis, for sitecustomize.py to put in the place of CuPy's.
#include <algorithm>

#include "library.h"

using namespace soft;

struct Sort {
    void *data, *order;  // `order` is null unless the indices are wanted
    size_t rows, length;
    bool descending;
};

template <class T>
static void sort_rows(const Sort& sort) {
    auto before = [&](auto a, auto b) {
        if (a.first != a.first || b.first != b.first) return a.first == a.first;  // NaNs come last
        return sort.descending ? a.first > b.first : a.first < b.first;
    };
    for (size_t first = 0; first < sort.rows * sort.length; first += sort.length) {
        std::vector<std::pair<T, size_t>> row;
        for (size_t n = 0; n < sort.length; n++) row.emplace_back(load<T>(sort.data, first + n), n);
        std::stable_sort(row.begin(), row.end(), before);
        for (size_t n = 0; n < sort.length; n++) {
            store(sort.data, first + n, row[n].first);
            if (sort.order) store(sort.order, first + n, row[n].second);
        }
    }
}

static auto sorter(char numpy_type) -> void (*)(const Sort&) {
    switch (numpy_type) {
        case '?':
        case 'B': return sort_rows<uint8_t>;
        case 'b': return sort_rows<int8_t>;
        case 'H': return sort_rows<uint16_t>;
        case 'h': return sort_rows<int16_t>;
        case 'I': return sort_rows<uint32_t>;
        case 'i': return sort_rows<int32_t>;
        case 'L':
        case 'Q': return sort_rows<uint64_t>;
        case 'l':
        case 'q': return sort_rows<int64_t>;
        case 'f': return sort_rows<float>;
        case 'd': return sort_rows<double>;
        default: return nullptr;
    }
}

// Whether the sort was queued.
extern "C" int softgpu_sort(char numpy_type, void* data, void* order, size_t rows, size_t length,
                            bool descending, void* stream) {
    auto typed = sorter(numpy_type);
    Sort sort{data, order, rows, length, descending};
    return typed && launch(stream, "sort", [=] { typed(sort); });
}
