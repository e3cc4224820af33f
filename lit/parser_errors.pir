// RUN: not pir-opt %s --split-input-file 2>&1 | FileCheck %s

// Each program has one mistake of syntax, and the error names the line.

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: unknown op 'func.func'; pir reads one pir.program
func.func @main() {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: the format version is 99, but this pir reads up to 1
pir.program version 99 () {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: there is no format version 0
pir.program version 0 () {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected ':', found 'tensor'
pir.program version 1 (%x tensor<f32>) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected a type such as tensor<2x?xf32>, found 'tensr'; did you mean 'tensor'?
pir.program version 1 (%x: tensr<f32>) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: unknown element type 'float32'; write f32
pir.program version 1 (%x: tensor<4xfloat32>) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: a shape is '*' alone
pir.program version 1 (%x: tensor<4x*xf32>) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: a tensor may have at most
pir.program version 1 (%x: tensor<99999999999x99999999999xf32>) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: dims needs one name for each axis
pir.program version 1 (%x: tensor<4xf32> dims ["n"]) {
  pir.return %x
}

// -----

// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: this string has an escape that JSON does not know
pir.program version 1 (%x: tensor<f32> as "\q") {
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: unknown op 'pir.tanhh'; did you mean 'pir.tanh'?
  %y = pir.tanhh %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected ',' or '=', found 'pir.exp'
  %y pir.exp %x
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: 1e999 is too large for any dtype
  %y = pir.add %x, 1e999
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: 300 is not a value of uint8
  %y = pir.constant 300 : tensor<ui8>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: the elements do not have the shape of a tensor<3xi64>
  %y = pir.constant [1, 2] : tensor<3xi64>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.constant needs its type
  %y = pir.constant [1, 2]
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.constant needs a static shape
  %y = pir.constant 1 : tensor<?xi64>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: pir.cumsum: an attribute is given twice
  %y = pir.cumsum %x {axis = 0, axis = 0}
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: attribute 'axis' does not fit in 64 bits
  %y = pir.cumsum %x {axis = 99999999999999999999}
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  %v = pir.weight 1.0 {key = "w"} : tensor<f32>
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: two different weights are named 'w'
  %w = pir.weight 2.0 {key = "w"} : tensor<f32>
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>, %c: tensor<i1>) {
  pir.if %c {
    pir.yield
  }
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected 'else', found 'pir.return'
  pir.return %x
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  pir.return %x
}
// CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected the end of the file
}

// -----

pir.program version 1 (%x: tensor<4xf32>) {
  // CHECK: parser_errors.pir:[[# @LINE + 1]]:{{[0-9]+}}: expected an op, or '}', but the file ends here
  pir.return %x
