// A container sees all of its host's cores. Threads beyond its quota only use the quota up sooner,
// and the whole process is then stopped for the rest of the period, typically 100 ms.
#include <sched.h>

#include <cstdio>
#include <cstring>
#include <string>
#include <thread>

#include "core/threads.h"

namespace fastcnn {
namespace {

// The first one or two numbers in a file. Missing ones, and the word "max", are 0.
std::pair<long long, long long> read_numbers(const std::string& path) {
  long long first = 0, second = 0;
  if (std::FILE* file = std::fopen(path.c_str(), "r")) {
    if (std::fscanf(file, "%lld %lld", &first, &second) < 1) first = 0;
    std::fclose(file);
  }
  return {first, second};
}

// `cpus`, or fewer if a control group or one of its ancestors has a quota. A container sees its own
// group as the root.
int64_t within_quota(const std::string& mount, std::string group, int64_t cpus) {
  while (true) {
    auto [quota, period] = read_numbers(mount + group + "/cpu.max");
    if (period == 0) {  // version 1 of control groups
      quota = read_numbers(mount + "/cpu" + group + "/cpu.cfs_quota_us").first;
      period = read_numbers(mount + "/cpu" + group + "/cpu.cfs_period_us").first;
    }
    if (quota > 0 && period > 0) cpus = std::min(cpus, ceil_div(quota, period));
    const size_t slash = group.rfind('/');
    if (slash == std::string::npos) return cpus;
    group.resize(slash);
  }
}

}  // namespace

int64_t usable_cpus(const char* root) {
  const std::string prefix = root;
  int64_t cpus = std::max(std::thread::hardware_concurrency(), 1u);
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) {
    cpus = CPU_COUNT(&allowed);
  }
#endif
  if (std::FILE* groups = std::fopen((prefix + "/proc/self/cgroup").c_str(), "r")) {
    // A line is "number:controllers:group". Version 2 names no controllers.
    for (char line[4096]; std::fscanf(groups, "%*d:%4095[^\n]", line) == 1;) {
      char* colon = std::strchr(line, ':');
      if (!colon) continue;
      const std::string controllers = "," + std::string(line, colon) + ",";
      if (colon == line || controllers.find(",cpu,") != std::string::npos) {
        cpus = within_quota(prefix + "/sys/fs/cgroup", colon + 1, cpus);
      }
    }
    std::fclose(groups);
  }
  return cpus;
}

}  // namespace fastcnn
