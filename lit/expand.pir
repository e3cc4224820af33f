// RUN: pir-opt %s -p unfuse,expand,guard --split-input-file | FileCheck %s

// CHECK-LABEL: (%composite:
// CHECK:      pir.reduce_max %composite
// CHECK-NEXT: pir.sub
// CHECK-NEXT: pir.exp
// CHECK-NOT:  pir.softmax
// CHECK:      pir.return %y
pir.program version 1 (%composite: tensor<4x8xf32>) {
  %y = pir.softmax %composite {axes = [1]}
  pir.return %y
}

// -----

// An integer divisor is checked, unless it is a constant that is not zero.
// CHECK-LABEL: (%division:
// CHECK:      [[CHECKED:%[0-9]+]] = pir.check %d, {{.*}}integer division by zero
// CHECK-NEXT: %a = pir.div %division, [[CHECKED]]
// CHECK-NOT:  pir.check
// CHECK:      pir.return
pir.program version 1 (%division: tensor<4xi64>, %d: tensor<4xi64>) {
  %a = pir.div %division, %d
  %b = pir.div %a, 2
  pir.return %b
}

// -----

// CHECK-LABEL: (%compiled:
// CHECK-NEXT: %a = pir.exp %compiled
// CHECK-NEXT: %b = pir.neg %a
// CHECK-NEXT: pir.return %b
pir.program version 1 (%compiled: tensor<4xf32>) {
  %y = pir.fused (%x = %compiled) {
    %a = pir.exp %x
    %b = pir.neg %a
    pir.yield %b
  }
  %z = pir.unpin %y
  pir.return %z
}
