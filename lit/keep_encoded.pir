// RUN: pir-opt %s -p keep-encoded | FileCheck %s

// A product along the rows reads the blocks, and so does a lookup of rows. A product across them needs the weights.
// CHECK:      %w = pir.decode %blocks
// CHECK-NEXT: %y = pir.encoded_matmul %x, %blocks {encoding = "q8_0", exact = true}
// CHECK-NEXT: %rows = pir.encoded_rows %blocks, %ids
// CHECK-NEXT: %z = pir.matmul %y, %w
// CHECK-NEXT: %columns = pir.gather %w, %ids {axis = 1}
pir.program version 1 (%x: tensor<4x32xf32>, %blocks: tensor<5x34xui8>, %ids: tensor<2xi64>) {
  %w = pir.decode %blocks {encoding = "q8_0"}
  %turned = pir.transpose %w {perm = [1, 0]}
  %y = pir.matmul %x, %turned
  %rows = pir.gather %w, %ids
  %z = pir.matmul %y, %w
  %columns = pir.gather %w, %ids {axis = 1}
  pir.return %y, %rows, %z, %columns
}
