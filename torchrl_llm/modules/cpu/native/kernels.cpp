// All kernels, as one library. library.py compiles and calls it.
#include "amx.h"
#include "attention.h"
#include "layers.h"
#include "logits.h"
#include "products.h"
