// Ends a launch with a message.
#include <cstdarg>
#include <cstdio>

#include "machine.h"

namespace emu {

static std::string format_list(const char* format, va_list arguments) {
  char line[2048];
  vsnprintf(line, sizeof line, format, arguments);
  return line;
}

std::string text(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  std::string result = format_list(format, arguments);
  va_end(arguments);
  return result;
}

void fail(const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  machine->error = format_list(format, arguments);
  va_end(arguments);
  if (const Lane* lane = running)
    machine->error += text("\n  in block %d, wave %d, lane %d, at @%x;", lane->wave->block->index, lane->wave->index,
                           lane->thread % lane->wave->size, lane->site);
  siglongjmp(machine->escape, 1);
}

static std::string state_of(const Lane& lane) {
  const Wave& wave = *lane.wave;
  if (!(wave.live & lane.bit)) return "exited";
  if (wave.runnable & lane.bit) return text("running, last seen at @%x;", lane.site);
  // The last lane to reach a barrier sleeps for its whole wave.
  if (wave.gathered == wave.all)
    for (int other = 0; other < wave.size; ++other)
      if (wave.lanes[other].detail && !lane.detail) return state_of(wave.lanes[other]);
  return text("in %s, %s, at @%x;", lane.awaits,
              lane.detail ? (*lane.detail)().c_str() : "which not every lane of the wave has reached", lane.site);
}

void fail_stuck(const char* why) {
  std::string& report = machine->error = why;
  for (const Cluster& cluster : machine->clusters)
    for (const Block& block : cluster.blocks) {
      const int threads = block.lanes.size(), size = machine->launch.wave_size;
      for (int first = 0, end; first < threads; first = end) {
        const std::string state = state_of(block.lanes[first]);
        for (end = first + 1; end < threads && state_of(block.lanes[end]) == state;) ++end;
        report += text("\n  block %d, threads %d-%d (waves %d-%d): %s", block.index, first, end - 1, first / size,
                       (end - 1) / size, state.c_str());
      }
    }
  if (machine->next_block < machine->launch.blocks)
    report += text("\n  blocks from %d on have no room to start", machine->next_block);
  siglongjmp(machine->escape, 1);
}

void fail_deserted(Wave& wave) {
  running = &wave.lanes[__builtin_ctzll(wave.gathered)];
  fail("every lane of a wave must reach %s, but the lanes in mask %#llx have exited", wave.operation,
       wave.all & ~wave.live);
}

void trap() noexcept {
  CALLER();
  fail("the kernel trapped");
}

}  // namespace emu
