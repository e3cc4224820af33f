// RUN: not pir-opt %s --split-input-file 2>&1 | FileCheck %s --check-prefix PIR
// RUN: xdsl-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics | FileCheck %s --check-prefix XDSL

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.add: operands have dtypes float32 and int64
// XDSL: pir.add: operands have dtypes float32 and int64
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.add"(%x, %i) : (tensor<4xf32>, tensor<i64>) -> tensor<4xf32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.exp: gives (tensor<4xf32>), not (tensor<5xf32>)
// XDSL: pir.exp: gives (tensor<4xf32>), not (tensor<5xf32>)
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.exp"(%x) : (tensor<4xf32>) -> tensor<5xf32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.add: Expected 2 operands, but got 1
// XDSL: Expected 2 operands, but got 1
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.add"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.reduce_sum: property 'axes' expected
// XDSL: property 'axes' expected
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.reduce_sum"(%x) : (tensor<4xf32>) -> tensor<f32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.index: operand 'position' at position 1 does not verify
// XDSL: operand 'position' at position 1 does not verify
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.index"(%x, %c) : (tensor<4xf32>, tensor<i1>) -> tensor<f32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: %y is not defined before this use
// XDSL: pir.exp: operand 0 is used before its definition
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %z = "pir.exp"(%y) : (tensor<4xf32>) -> tensor<4xf32>
  %y = "pir.exp"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 2]]:{{[0-9]+}}: pir.program: the program must end in pir.return
// XDSL: 'pir.yield' expects parent op to be one of
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  "pir.yield"() : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.cast: unknown element type f80
// XDSL: unknown element type f80
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.cast"(%x) <{to = f16}> : (tensor<4xf32>) -> tensor<4xf80>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: pir.constant: its value has 2 bytes, but a tensor<f32> has 4
// XDSL: its value has 2 bytes
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.constant"() <{value = "0x0000"}> : () -> tensor<f32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 4]]:{{[0-9]+}}: unknown op 'pir.epx'; did you mean 'pir.exp'?
// XDSL: Operation pir.epx is not registered
"pir.program"() <{names = ["x", "i", "c"], dims = [[], [], []]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  %y = "pir.epx"(%x) : (tensor<4xf32>) -> tensor<4xf32>
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()

// -----

// PIR:  generic_errors.mlir:[[# @LINE + 2]]:{{[0-9]+}}: pir.program: has 3 inputs, but 1 names
// XDSL: has 3 inputs, but 1 names
"pir.program"() <{names = ["x"], dims = [[]]}> ({
^bb0(%x: tensor<4xf32>, %i: tensor<i64>, %c: tensor<i1>):
  "pir.return"() <{names = []}> : () -> ()
}) : () -> ()
