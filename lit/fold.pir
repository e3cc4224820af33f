// RUN: pir-opt %s -p fold,dce --split-input-file | FileCheck %s

// CHECK-LABEL: (%chain:
// CHECK-NEXT: pir.constant [3.0, 8.0] : tensor<2xf32>
// CHECK-NEXT: %y = pir.add %chain,
pir.program version 1 (%chain: tensor<2xf32>) {
  %a = pir.constant [1.0, 2.0] : tensor<2xf32>
  %w = pir.weight [3.0, 4.0] {key = "w"} : tensor<2xf32>
  %product = pir.mul %a, %w
  %y = pir.add %chain, %product
  pir.return %y
}

// -----

// CHECK-LABEL: (%trainable:
// CHECK: %doubled = pir.add %w, %w
pir.program version 1 (%trainable: tensor<2xf32>) {
  %w = pir.weight [3.0, 4.0] {key = "w", trainable = true} : tensor<2xf32>
  %doubled = pir.add %w, %w
  pir.return %doubled
}

// -----

// Folding keeps dtypes and IEEE rules: a quotient is truncated, an int64 is exact, inf * 0 is NaN.
// CHECK-LABEL: (%exact:
// CHECK-DAG: pir.constant -3 : tensor<i64>
// CHECK-DAG: pir.constant 9007199254740993 : tensor<i64>
// CHECK-DAG: pir.constant {{nan|0xFFC00000}} : tensor<f32>
pir.program version 1 (%exact: tensor<f32>) {
  %quotient = pir.div -7, 2
  %odd = pir.add 9007199254740992, 1
  %undefined = pir.mul inf, 0.0
  pir.return %quotient, %odd, %undefined
}

// -----

// Nothing large is built from something small.
// CHECK-LABEL: (%huge:
// CHECK: %ones = pir.broadcast
// CHECK: %count = pir.iota
pir.program version 1 (%huge: tensor<f32>) {
  %ones = pir.broadcast 1.0, 1000
  %count = pir.iota 1000000000
  pir.return %ones, %count
}

// -----

// What would fail is left to the run.
// CHECK-LABEL: (%failing:
// CHECK: %quotient = pir.div
pir.program version 1 (%failing: tensor<f32>) {
  %quotient = pir.div 1, 0
  pir.return %quotient
}
