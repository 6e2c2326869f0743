#pragma once

struct LateWrite {
  const long long* from;
  long long* to;
  long long words;
};
