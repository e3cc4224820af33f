// Square roots by Newton's method: it loops until every element has settled, however many trips that takes.
// The absolute value is computed only if some element is negative.
//
//   pir-run examples/newton.pir --input x=2,9,-16
pir.program version 1 (%x: tensor<?xf32>) {
  %lowest = pir.reduce_min %x {axes = [0]}
  %negative = pir.lt %lowest, 0.0
  %square = pir.if %negative {
    %magnitude = pir.abs %x
    pir.yield %magnitude
  } else {
    pir.yield %x
  }
  %first = pir.max %square, 1.0
  %root, %trips = pir.while true (%guess = %first, %count = 0) {
    %quotient = pir.div %square, %guess
    %sum = pir.add %guess, %quotient
    %better = pir.mul %sum, 0.5
    // Guesses only fall, so the largest relative drop says how far there is to go.
    %drop = pir.sub %guess, %better
    %scale = pir.add %better, 1e-6
    %relative = pir.div %drop, %scale
    %worst = pir.reduce_max %relative {axes = [0]}
    %again = pir.gt %worst, 1e-6
    %counted = pir.add %count, 1
    pir.yield %again, %better, %counted
  }
  pir.return %root as "root", %trips as "trips"
}
