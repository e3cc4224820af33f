// RUN: pir-opt %s -p fuse,interleave --split-input-file | FileCheck %s

// CHECK-LABEL: (%x:
// CHECK: pir.fused
// CHECK: pir.cos
// CHECK: pir.sin
// CHECK: pir.interleave {{.*}} : tensor<100x2xf32>
// CHECK-NOT: pir.concat
// CHECK: pir.return
pir.program version 1 (%x: tensor<100xf32>) {
  %re = pir.cos %x
  %im = pir.sin %x
  %first = pir.unsqueeze %re {axes = [1]}
  %second = pir.unsqueeze %im {axes = [1]}
  %pairs = pir.concat %first, %second {axis = 1}
  pir.return %pairs
}

// -----

// The second half needs the sum of the first, so they cannot be one kernel.
// CHECK-LABEL: (%y:
// CHECK-NOT: pir.interleave
// CHECK: pir.concat
pir.program version 1 (%y: tensor<100xf32>) {
  %re = pir.cos %y
  %sums = pir.cumsum %re {axis = 0}
  %im = pir.sin %sums
  %first = pir.unsqueeze %re {axes = [1]}
  %second = pir.unsqueeze %im {axes = [1]}
  %pairs = pir.concat %first, %second {axis = 1}
  pir.return %pairs
}
