from tests.load.mig_orders import TARGET, Offer


def test_the_published_order_of_mig_devices_places_far_more_arrivals_than_nvidias(make_rig):
    rig = make_rig(gpus=1, profile="h100")
    rig.start("--feature-gates=DynamicMIG=true")
    offer = Offer.of(rig)

    orders = offer.orders()

    assert (len(orders), sum(map(offer.by_name().places, orders))) == (423, 286)
    assert sum(map(offer.places, orders)) >= TARGET
