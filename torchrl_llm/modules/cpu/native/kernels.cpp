// All kernels, as one library. library.py compiles and calls it.
#include "attention.h"
#include "layers.h"
#include "logits.h"
#include "pages.h"
#include "products.h"
