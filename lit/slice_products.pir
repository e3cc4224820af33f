// RUN: pir-opt %s -p slice-products --split-input-file | FileCheck %s

// CHECK-LABEL: (%last:
// CHECK: pir.slice %last
// CHECK-NEXT: pir.tanh %{{.*}} : tensor<1x8xf32>
// CHECK-NEXT: pir.matmul %{{.*}}, %w : tensor<1x100xf32>
pir.program version 1 (%last: tensor<50x8xf32>, %w: tensor<8x100xf32>) {
  %back = pir.constant -1 : tensor<i64>
  %hidden = pir.tanh %last
  %logits = pir.matmul %hidden, %w
  %row = pir.index %logits, %back
  pir.return %row
}

// -----

// Each row depends on the largest of all.
// CHECK-LABEL: (%mixed:
// CHECK: pir.matmul %mixed, %w : tensor<50x100xf32>
pir.program version 1 (%mixed: tensor<50x8xf32>, %w: tensor<8x100xf32>) {
  %back = pir.constant -1 : tensor<i64>
  %logits = pir.matmul %mixed, %w
  %top = pir.reduce_max %logits {axes = [0], keepdims = true}
  %shifted = pir.sub %logits, %top
  %row = pir.index %shifted, %back
  pir.return %row
}
