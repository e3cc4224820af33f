// RUN: pir-opt %s -p narrow-sorts,dce --split-input-file | FileCheck %s

// The first three of the reversed order are the last three of the order.
// CHECK-LABEL: (%top:
// CHECK-DAG: %[[START:.*]] = pir.constant 97 :
// CHECK-NOT: pir.argsort %top
// CHECK: pir.argsort_part %top, %[[START]], %{{.*}} {axis = 0} : tensor<3xi64>
// CHECK-NOT: pir.argsort %top
// CHECK: pir.return
pir.program version 1 (%top: tensor<100xf32>) {
  %zero = pir.constant 0 : tensor<i64>
  %one = pir.constant 1 : tensor<i64>
  %three = pir.constant 3 : tensor<i64>
  %back = pir.constant -1 : tensor<i64>
  %before = pir.constant -9223372036854775807 : tensor<i64>
  %after = pir.constant 9223372036854775807 : tensor<i64>
  %order = pir.argsort %top {axis = 0}
  %reversed = pir.slice %order, %after, %before, %back {axes = [0]}
  %best = pir.slice %reversed, %zero, %three, %one {axes = [0]}
  pir.return %best
}

// -----

// The whole order is needed too, so the part is read from it.
// CHECK-LABEL: (%whole:
// CHECK-NEXT: %order = pir.argsort %whole
// CHECK-NEXT: %one = pir.index %order, %i
pir.program version 1 (%whole: tensor<100xf32>, %i: tensor<i64>) {
  %order = pir.argsort %whole {axis = 0}
  %one = pir.index %order, %i {axis = 0}
  pir.return %one, %order
}
