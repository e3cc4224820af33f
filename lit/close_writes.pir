// RUN: pir-opt %s -p close-writes --split-input-file | FileCheck %s

// The update passes the arithmetic on its position.
// CHECK-LABEL: (%near:
// CHECK:      %next = pir.add
// CHECK-NEXT: %row = pir.exp
// CHECK-NEXT: pir.set_slice
pir.program version 1 (%near: tensor<?x8xf32>, %x: tensor<8xf32>, %i: tensor<i64>) {
  %row = pir.exp %x
  %next = pir.add %i, %i
  %y = pir.set_slice %near, %row, %next {axes = [0], indexed = [0]}
  pir.return %y
}

// -----

// It would keep its operand alive across an op that takes memory, so it stays.
// CHECK-LABEL: (%far:
// CHECK:      %row = pir.exp
// CHECK-NEXT: %table = pir.sin
pir.program version 1 (%far: tensor<?x8xf32>, %x: tensor<8xf32>, %i: tensor<i64>) {
  %row = pir.exp %x
  %table = pir.sin %far
  %y = pir.set_slice %table, %row, %i {axes = [0], indexed = [0]}
  pir.return %y
}
