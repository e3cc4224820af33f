// RUN: pir-opt %s -p inline,dce --split-input-file | FileCheck %s

// A small function takes the place of its calls.
// CHECK-LABEL: (%small:
// CHECK-NEXT: %[[ONCE:.*]] = pir.exp %small
// CHECK-NEXT: %[[TWICE:.*]] = pir.exp %[[ONCE]]
// CHECK-NEXT: pir.return %[[TWICE]]
pir.program version 1 (%small: tensor<4xf32>) {
  pir.function "grow" (%x: tensor<4xf32>) : tensor<4xf32> {
    %y = pir.exp %x
    pir.yield %y
  }
  %a = pir.call %small {callee = "grow"}
  %b = pir.call %a {callee = "grow"}
  pir.return %b
}

// -----

// Of two that call each other, one stays. It takes in the constant that it is always given, and loses what nothing reads.
// CHECK-LABEL: (%mutual:
// CHECK-NEXT: %half = pir.constant 0.5
// CHECK-NEXT: pir.function "outer" (%x: tensor<f32>) : tensor<f32> {
// CHECK-NEXT:   %large = pir.gt %x, %half
// CHECK-NEXT:   pir.if %large
// CHECK-NEXT:     %less = pir.mul %x, %half
// CHECK-NEXT:     pir.call %less {callee = "outer"} : tensor<f32>
// CHECK-NOT:  pir.function
// CHECK:      pir.call %mutual {callee = "outer"} : tensor<f32>
pir.program version 1 (%mutual: tensor<f32>) {
  %half = pir.constant 0.5 : tensor<f32>
  pir.function "outer" (%x: tensor<f32>, %by: tensor<f32>, %idle: tensor<f32>) : tensor<f32>, tensor<f32> {
    %large = pir.gt %x, %by
    %r, %s = pir.if %large {
      %a, %b = pir.call %x, %by, %idle {callee = "inner"} : tensor<f32>, tensor<f32>
      pir.yield %a, %b
    } else {
      pir.yield %x, %idle
    }
    pir.yield %r, %s
  }
  pir.function "inner" (%y: tensor<f32>, %by: tensor<f32>, %idle: tensor<f32>) : tensor<f32>, tensor<f32> {
    %less = pir.mul %y, %by
    %a, %b = pir.call %less, %by, %idle {callee = "outer"}
    pir.yield %a, %b
  }
  %r, %unread = pir.call %mutual, %half, %mutual {callee = "outer"}
  pir.return %r
}
