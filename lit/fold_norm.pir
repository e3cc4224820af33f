// RUN: pir-opt %s -p fold-norm,dce --split-input-file | FileCheck %s

// (conv - mean) / deviation * gain + bias is one conv and one add.
// CHECK-LABEL: (%image:
// CHECK-DAG:  pir.constant {{\[+}}1.5{{\]+}}, {{\[+}}-4.0{{\]+}} : tensor<2x1x1xf32>
// CHECK-DAG:  pir.constant {{\[+}}8.5], [22.0]] : tensor<2x1xf32>
// CHECK:      pir.conv %image,
// CHECK-NEXT: %y = pir.add
// CHECK-NEXT: pir.return %y
pir.program version 1 (%image: tensor<1x1x5xf32>) {
  %filters = pir.constant [[[1.0]], [[4.0]]] : tensor<2x1x1xf32>
  %mean = pir.constant [[1.0], [2.0]] : tensor<2x1xf32>
  %deviation = pir.constant [[2.0], [4.0]] : tensor<2x1xf32>
  %gain = pir.constant [[3.0], [-4.0]] : tensor<2x1xf32>
  %bias = pir.constant [[10.0], [20.0]] : tensor<2x1xf32>
  %features = pir.conv %image, %filters {strides = [1], pads = [0, 0], dilations = [1]}
  %centred = pir.sub %features, %mean
  %normal = pir.div %centred, %deviation
  %scaled = pir.mul %normal, %gain
  %y = pir.add %scaled, %bias
  pir.return %y
}

// -----

// The columns of a matrix are its channels. A shift so large that it rounds is left as it is.
// CHECK-LABEL: (%matrix:
// CHECK:      pir.constant {{\[+}}2.0, 6.0]] : tensor<1x2xf32>
// CHECK-NOT:  pir.mul
// CHECK:      %up = pir.add
// CHECK:      %rounded = pir.sub %up
pir.program version 1 (%matrix: tensor<?x1xf32>) {
  %w = pir.constant [[1.0, 2.0]] : tensor<1x2xf32>
  %gain = pir.constant [2.0, 3.0] : tensor<2xf32>
  %product = pir.matmul %matrix, %w
  %scaled = pir.mul %product, %gain
  %up = pir.add %scaled, 12582912.0
  %rounded = pir.sub %up, 12582912.0
  pir.return %rounded
}

// -----

// Nothing folds into a trainable weight, along another axis, or into a result that is also used as it is.
// CHECK-LABEL: (%left_alone:
// CHECK: %a = pir.mul %first, %columns
// CHECK: %b = pir.mul %second, %rows
// CHECK: %c = pir.mul %third, %columns
pir.program version 1 (%left_alone: tensor<2x1xf32>) {
  %trained = pir.weight [[1.0, 2.0]] {key = "w", trainable = true} : tensor<1x2xf32>
  %v = pir.constant [[1.0, 2.0]] : tensor<1x2xf32>
  %w = pir.constant [[3.0, 4.0]] : tensor<1x2xf32>
  %columns = pir.constant [2.0, 3.0] : tensor<2xf32>
  %rows = pir.constant [[2.0], [3.0]] : tensor<2x1xf32>
  %first = pir.matmul %left_alone, %trained
  %a = pir.mul %first, %columns
  %second = pir.matmul %left_alone, %v
  %b = pir.mul %second, %rows
  %third = pir.matmul %left_alone, %w
  %c = pir.mul %third, %columns
  pir.return %a, %b, %c, %third
}
