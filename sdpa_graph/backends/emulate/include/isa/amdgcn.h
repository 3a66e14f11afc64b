// Supplies clang's AMD builtins, each only for the chips that have it, then includes kernels/isa/amdgcn.h as it is.
#pragma once

#include "emulate/amd_builtins.h"

#include_next "isa/amdgcn.h"
