//go:build linux && cgo

#include <cstdlib>
#include <iterator>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <utility>

#include "_cgo_export.h"

// Entering Go costs more than a free does, so frees ride with the next allocation.
// A late free is safe, and nothing could have used the memory sooner.
namespace {

// None has a destructor to run, since PyTorch frees from exit handlers.
std::mutex mutex;
uintptr_t pending[64];
size_t count;

void flush() { gpumem_free_all(pending, std::exchange(count, 0)); }

} // namespace

// PyTorch does not check for a null result: it would launch kernels on it. So a
// failure must be an exception, thrown here as none may cross a Go frame.
extern "C" void *gpumem_malloc(size_t size, int device, void *stream) {
	std::lock_guard<std::mutex> lock(mutex);
	uintptr_t addr = 0;
	if (char *message = gpumem_exchange(pending, std::exchange(count, 0), size, device, reinterpret_cast<uintptr_t>(stream), &addr)) {
		std::unique_ptr<char, void (*)(void *)> owner(message, std::free);
		throw std::runtime_error(message);
	}
	return reinterpret_cast<void *>(addr);
}

extern "C" void gpumem_free(void *addr, size_t, int, void *) {
	std::lock_guard<std::mutex> lock(mutex);
	pending[count++] = reinterpret_cast<uintptr_t>(addr);
	if (count == std::size(pending)) {
		flush();
	}
}

// gpumem_trim is torch.cuda.empty_cache.
extern "C" void gpumem_trim() {
	std::lock_guard<std::mutex> lock(mutex);
	flush();
	gpumem_trim_idle();
}
