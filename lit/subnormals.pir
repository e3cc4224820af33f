// RUN: pir-opt %s -p flush-subnormals,dce | FileCheck %s

// Beside ordinary numbers the subnormal ones go. Where all are tiny, they may matter.
// CHECK-DAG: [[FLUSHED:%[a-z0-9]+]] = pir.constant {{\[+}}1.0, 0.0, 0.5]]
// CHECK-DAG: %tiny = pir.constant {{\[+}}1e-30, 1e-40, 0.0]]
// CHECK:     %y = pir.matmul %x, [[FLUSHED]]
// CHECK:     %z = pir.matmul %x, %tiny
pir.program version 1 (%x: tensor<4x1xf32>) {
  %mixed = pir.constant [[1.0, 1.0e-40, 0.5]] : tensor<1x3xf32>
  %tiny = pir.constant [[1.0e-30, 1.0e-40, 0.0]] : tensor<1x3xf32>
  %y = pir.matmul %x, %mixed
  %z = pir.matmul %x, %tiny
  pir.return %y, %z
}
