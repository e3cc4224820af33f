// RUN: pir-opt %s --plan --print-after-all 2>&1 | FileCheck %s
// RUN: pir-opt %s --plan -O1 --print-after-all 2>&1 | FileCheck %s --check-prefix=KERNELS

// The product reads the embedding's transpose in panels, and the lookup reads its rows from the same ones.
// A weight that may change stays as it is.
// CHECK-LABEL: IR Dump After pack
// CHECK-DAG: %table = pir.weight {{.*}}key = "table", layouts = ["[[PANELS:panels[^"]*shape=.40, 2., strides=.1, 40..]]"]
// CHECK-DAG: pir.weight {key = "constant.{{[0-9]+}}", layouts = ["[[PANELS]]"]} : tensor<40x2xf32>
// CHECK-DAG: %trained = pir.weight {{.*}}{key = "trained", trainable = true} :
// CHECK: pir.gather %table, %ids

// At -O1 the lookup is NumPy's, which knows no panels.
// KERNELS-LABEL: IR Dump After pack
// KERNELS-DAG: %table = pir.weight {key = "table"} :
// KERNELS-DAG: pir.weight {key = "constant.{{[0-9]+}}", layouts = ["panels
pir.program version 1 (%ids: tensor<?xi64>) {
  %table = pir.weight {key = "table"} : tensor<2x40xf32>
  %trained = pir.weight [[1, 2], [3, 4]] {key = "trained", trainable = true} : tensor<2x2xf32>
  %rows = pir.gather %table, %ids {axis = 0}
  %turned = pir.transpose %table {perm = [1, 0]}
  %logits = pir.matmul %rows, %turned
  %y = pir.matmul %logits, %trained
  pir.return %y
}
weights {
  "table" = "AAAAAAAAgD8AAABAAABAQAAAgEAAAKBAAADAQAAA4EAAAABBAAAQQQAAIEEAADBBAABAQQAAUEEAAGBBAABwQQAAgEEAAIhBAACQQQAAmEEAAKBBAACoQQAAsEEAALhBAADAQQAAyEEAANBBAADYQQAA4EEAAOhBAADwQQAA+EEAAABCAAAEQgAACEIAAAxCAAAQQgAAFEIAABhCAAAcQgAAIEIAACRCAAAoQgAALEIAADBCAAA0QgAAOEIAADxCAABAQgAAREIAAEhCAABMQgAAUEIAAFRCAABYQgAAXEIAAGBCAABkQgAAaEIAAGxCAABwQgAAdEIAAHhCAAB8QgAAgEIAAIJCAACEQgAAhkIAAIhCAACKQgAAjEIAAI5CAACQQgAAkkIAAJRCAACWQgAAmEIAAJpCAACcQgAAnkI=",
}
