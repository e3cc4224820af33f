// RUN: pir-opt %s -p 'grad{wrt=x},canonicalize,dce' | FileCheck %s --check-prefix GRAD
// RUN: pir-opt %s -p 'value-and-grad{wrt=x,w},canonicalize,dce' | FileCheck %s --check-prefix BOTH

// The gradient alone needs neither the product nor the sum.
// GRAD-NOT: pir.reduce_sum
// GRAD:     pir.cos %x
// GRAD-NOT: pir.sin
// GRAD:     pir.return {{%[^,]+$}}

// BOTH: pir.sin %x
// BOTH: pir.return {{%[^,]+, %[^,]+, %[^,]+$}}
pir.program version 1 (%x: tensor<4xf32>, %w: tensor<4xf32>) {
  %s = pir.sin %x
  %y = pir.mul %s, %w
  pir.return %y
}
